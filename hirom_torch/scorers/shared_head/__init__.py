"""The head that weighs the scorers, and its fitting."""
