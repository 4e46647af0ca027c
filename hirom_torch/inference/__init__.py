"""Using a fitted model: answers as records, whole files, explanations and exported graphs."""
