"""Scores as functions, their accumulators, and the torchmetrics classes over them."""
