"""Processes with weights, of which each prompt draws one. A single process is a mixture of one."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from lemmalens.core.errors import LemmaLensError, require_positive, require_range
from lemmalens.tasks.autoregression.process import Process

MAX_PROCESSES = 100


@dataclass(frozen=True)
class Mixture:
    weights: tuple[float, ...]  # as given, not normalised
    processes: tuple[Process, ...]

    def __post_init__(self) -> None:
        require_range("The number of processes in tasks", len(self.processes), 1, MAX_PROCESSES)
        for weight in self.weights:
            require_positive("Each weight in tasks", weight)

    @classmethod
    def parse(cls, given: Any) -> "Mixture":
        """From "weight:phi:sigma/weight:phi:sigma", or [[weight, phi, sigma], ...] as a list or as JSON."""
        try:
            rows = given
            if isinstance(given, str):
                is_json = given.lstrip().startswith("[")
                rows = json.loads(given) if is_json else [row.split(":") for row in given.split("/")]
            parts = [(float(weight), Process(_numbers(phi), float(sigma))) for weight, phi, sigma in rows]
        except (TypeError, ValueError):
            raise LemmaLensError(
                f"tasks must list weight:phi:sigma for each process, with / between them, such as "
                f"tasks=1:0.6,-0.3:1/1:-0.6,0.3:1, but is {given!r}."
            ) from None
        return cls(tuple(weight for weight, _ in parts), tuple(process for _, process in parts))

    def __str__(self) -> str:
        pairs = zip(self.weights, self.processes, strict=True)
        return "/".join(f"{weight:.15g}:{process.spelled_phi}:{process.sigma:.15g}" for weight, process in pairs)

    def __iter__(self) -> Iterator[tuple[float, Process]]:
        return zip(self.probabilities.tolist(), self.processes, strict=True)

    @property
    def probabilities(self) -> Float[np.ndarray, " process"]:
        return np.array(self.weights) / sum(self.weights)

    @property
    def order(self) -> int:
        return max(process.order for process in self.processes)

    @property
    def variance(self) -> float:
        return sum(share * process.variance for share, process in self)

    @property
    def explained_variance(self) -> float:
        return sum(share * process.explained_variance for share, process in self)

    def bayes_errors(self, horizon: int) -> Float[np.ndarray, " horizon"]:
        """The least error by step, for a forecaster who is told which process was drawn."""
        return self.probabilities @ np.array([process.bayes_errors(horizon) for process in self.processes])

    def posterior(self, series: Float[np.ndarray, "batch time"]) -> Float[np.ndarray, "batch process"]:
        if len(self.processes) == 1:
            return np.ones((len(series), 1))
        scores = np.stack([np.log(share) + process.log_likelihood(series) for share, process in self], axis=1)
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def forecasts(
        self, series: Float[np.ndarray, "batch time"], horizon: int
    ) -> Float[np.ndarray, "batch process horizon"]:
        return np.stack([process.forecast(series, horizon) for process in self.processes], axis=1)

    def bayes_forecast(
        self, series: Float[np.ndarray, "batch time"], horizon: int = 1
    ) -> Float[np.ndarray, "batch horizon"]:
        """The posterior mean of the next values, from the series alone."""
        return np.einsum("bp,bph->bh", self.posterior(series), self.forecasts(series, horizon))


def _numbers(phi: Any) -> tuple[float, ...]:
    return tuple(map(float, phi.split(",") if isinstance(phi, str) else np.atleast_1d(phi)))
