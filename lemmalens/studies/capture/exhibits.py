"""The figure and the table of one capture experiment."""

from typing import Any

import numpy as np

from lemmalens.reports.exhibits import Lines, Series, Table
from lemmalens.studies.capture.evidence import Evidence
from lemmalens.studies.capture.growth import Growth


def growth_chart(evidence: Evidence, growth: Growth) -> Lines:
    experiment = evidence.experiment
    low, high = evidence.bounds("low"), evidence.bounds("high")
    sizes, done = np.broadcast_to(experiment.sizes[1:], high.shape), np.isfinite(high)
    series = [
        Series("one seed", high[done], sizes[done], "trained", style="points"),
        Series("censored: needs more", low[~done], sizes[~done], "control", style="points"),
    ]
    # With many censored runs the best curve is arbitrary, and would dwarf the points.
    if not growth.lacks and done.mean() > 0.5:
        grid = np.geomspace(growth.origin, experiment.sizes[-1], 40)
        series.append(Series("best logarithm", growth.log_curve(grid), grid, "optimum", style="dashed"))
        series.append(
            Series(f"best exponent, {growth.exponent.estimate:.2f}", growth.power_curve(grid), grid, "baseline")
        )
    return Lines(
        f"Extra samples on {experiment.task}",
        "The size axis is logarithmic, so logarithmic growth is a straight line and a power law bends upwards. "
        "A censored run is drawn at its budget; its true count lies higher. Seeds with equal counts overlap.",
        [each for each in series if np.size(each.y)],
        x_label=f"size {experiment.size_parameter}",
        y_label="extra samples",
        log_x=True,
    )


def size_table(evidence: Evidence) -> Table:
    runs = list(evidence.runs.values())
    first = [run["first"] for run in runs]
    later = [[run["later"][column] for run in runs if run["later"]] for column in range(len(evidence.controls))]
    rows = [[_before(first), "trained here", _counts(first)]]
    rows += [
        [_before(went_on), _counts(went_on), _counts(fresh)]
        for went_on, fresh in zip(later, evidence.controls, strict=True)
    ]
    return Table(
        f"Samples by size on {evidence.experiment.task}",
        "Counts are medians over seeds. Going on from the checkpoint should be cheaper than starting from scratch. "
        "If the error of the best constant answer falls with size, the task itself gets easier.",
        ["size", "error of a constant", "error before training", "samples from the checkpoint", "samples from scratch"],
        [
            [size, round(1 - constant, 3), *row]
            for size, constant, row in zip(evidence.experiment.sizes, evidence.constant_accuracy, rows, strict=True)
        ],
    )


def _before(stages: list[dict[str, Any]]) -> float | None:
    return round(float(np.mean([stage["errors"][0] for stage in stages])), 3) if stages else None


def _counts(stages: list[dict[str, Any]]) -> str:
    if not stages:
        return "not run"
    censored = [stage["high"] is None for stage in stages]
    median = np.median([np.inf if stage["high"] is None else stage["high"] for stage in stages])
    bound = np.median([stage["low"] if stage["high"] is None else stage["high"] for stage in stages])
    text = f"over {bound:,.0f}" if np.isinf(median) else f"{median:,.0f}"
    return f"{text} ({sum(censored)} of {len(stages)} censored)" if any(censored) else text
