"""Ridge regression from second moments, so that activations can be streamed and dropped."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

# Relative to the mean variance of the features.
_PENALTIES = (1e-9, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


@dataclass
class Moments:
    """Sums of products of features, with a constant 1 last, and targets."""

    xx: Any = 0
    xy: Any = 0

    def add(self, features: Float[Tensor, "row feature"], targets: Float[Tensor, "row target"]) -> None:
        x = with_constant(features)
        self.xx, self.xy = self.xx + x.T @ x, self.xy + x.T @ targets.double()


def with_constant(features: Float[Tensor, "row feature"]) -> Float[Tensor, "row feature+1"]:
    return torch.nn.functional.pad(features.cpu().double(), (0, 1), value=1.0)


def fit_ridge(training: Moments, validation: Moments, groups: list[slice]) -> tuple[Tensor, list[float]]:
    """Weights [feature + 1, target], with for each group of targets the penalty that does best on `validation`.

    Also each group's squared error there, less the targets' own sum of squares. The constant is not penalised.
    """
    count = training.xx[-1, -1]
    mean_x, mean_y = training.xx[-1, :-1] / count, training.xy[-1] / count
    variances, axes = torch.linalg.eigh(training.xx[:-1, :-1] / count - mean_x.outer(mean_x))
    variances = variances.clamp(min=0)
    covariances = axes.T @ (training.xy[:-1] / count - mean_x.outer(mean_y))
    best, errors = torch.zeros_like(training.xy), [torch.inf] * len(groups)
    for penalty in _PENALTIES:
        slopes = axes @ (covariances / (variances + penalty * variances.mean() + 1e-30)[:, None])
        weights = torch.cat([slopes, (mean_y - mean_x @ slopes)[None]])
        by_target = (weights * (validation.xx @ weights - 2 * validation.xy)).sum(0)
        for index, columns in enumerate(groups):
            if (error := float(by_target[columns].sum())) < errors[index]:
                best[:, columns], errors[index] = weights[:, columns], error
    return best, errors
