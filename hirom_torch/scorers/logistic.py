"""Logistic regression with a few weights, which turns scores into probabilities."""

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_STEPS = 30
LEAST_GAIN = 0.1  # of the log-likelihood


def fit_logistic(
    inputs: Tensor, truth: Tensor, weights: Tensor, prior: Tensor, precision: Tensor | float = 1
) -> Tensor:
    """The most probable weights under a normal prior, by Newton's method."""
    inputs, truth, weights, found = (values.double() for values in (inputs, truth, weights, prior))
    pull = precision * torch.ones_like(found)

    def loss(at: Tensor) -> Tensor:
        logits = inputs @ at
        return weights @ (F.softplus(logits) - truth * logits) + pull @ (at - prior).square() / 2

    for _ in range(MOST_STEPS):
        fitted = (inputs @ found).sigmoid()
        gradient = inputs.T @ (weights * (fitted - truth)) + pull * (found - prior)
        step = torch.linalg.solve((inputs.T * (weights * fitted * (1 - fitted))) @ inputs + pull.diag(), gradient)
        if gradient @ step < LEAST_GAIN:
            return found - step

        before = loss(found)
        while loss(found - step) > before:
            step /= 3
        found = found - step
    return found
