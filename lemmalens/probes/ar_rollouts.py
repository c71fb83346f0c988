"""Forecasts many steps ahead. A cubic forecast can explode, so paths are counted and medians reported."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from lemmalens.core.errors import require_choice
from lemmalens.probes.ar_coefficients import Forecaster
from lemmalens.tasks.ar import AR

CONTEXTS = ("growing", "sliding")
EXPLOSION = 10  # standard deviations of the series, which a Gaussian path never reaches


def roll_out(
    forecast: Forecaster,
    series: Float[np.ndarray, "batch time"],
    horizon: int,
    context: str = "sliding",
    truth: Float[np.ndarray, "batch horizon"] | None = None,
) -> Float[np.ndarray, "batch horizon"]:
    """Feed each forecast back, or with `truth` the real next value (teacher forcing)."""
    require_choice("context", context, CONTEXTS)
    forecasts = np.empty((len(series), horizon))
    for step in range(horizon):
        with np.errstate(all="ignore"):
            forecasts[:, step] = forecast(series)
        fed = forecasts if truth is None else truth
        series = np.column_stack([series[:, int(context == "sliding") :], fed[:, step]])
    return forecasts


def has_exploded(forecasts: Float[np.ndarray, "batch horizon"], spread: float) -> Bool[np.ndarray, "batch horizon"]:
    """True from a path's first forecast that is not finite or is beyond EXPLOSION times `spread`."""
    return np.logical_or.accumulate(~(np.abs(forecasts) <= EXPLOSION * spread), axis=1)


@dataclass(frozen=True)
class Rollouts:
    """Forecasts of the same paths. An exploded forecast is stored as infinity, which keeps medians right."""

    truth: Float[np.ndarray, "batch horizon"]
    bayes: Float[np.ndarray, "batch horizon"]
    forced: dict[str, np.ndarray]  # by context
    fed_back: dict[str, np.ndarray]

    def exploded(self, context: str) -> Bool[np.ndarray, "batch horizon"]:
        return np.isinf(self.fed_back[context])

    def errors(self, forecasts: Float[np.ndarray, "batch horizon"]) -> Float[np.ndarray, "batch horizon"]:
        return (forecasts - self.truth) ** 2


def rollouts(
    forecast: Forecaster, task: AR, count: int, horizon: int, contexts: tuple[str, ...], rng: np.random.Generator
) -> Rollouts:
    paths, _ = task.paths(count, task.n + horizon, rng)
    series, truth = paths[:, : task.n], paths[:, task.n :]
    spread = max(process.variance for process in task.mixture.processes) ** 0.5
    forced = {context: roll_out(forecast, series, horizon, context, truth) for context in contexts}
    fed_back = {context: roll_out(forecast, series, horizon, context) for context in contexts}
    for forecasts in fed_back.values():
        forecasts[has_exploded(forecasts, spread)] = np.inf
    return Rollouts(truth, task.mixture.bayes_forecast(series, horizon), forced, fed_back)
