"""Classification trees under asymmetric penalties, grown and pruned as R's rpart does it."""
