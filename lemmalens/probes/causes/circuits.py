"""The search for the smallest set of heads that keeps the loss when all the others are replaced."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lemmalens.core.errors import LemmaLensError, require_range
from lemmalens.probes.causes.experiments import Experiment
from lemmalens.probes.causes.heads import Head, all_heads
from lemmalens.probes.causes.patching import patch, patch_each_head
from lemmalens.probes.causes.replacements import Replacement


@dataclass(frozen=True)
class Circuit:
    """`kept` is its share of the gap between no heads and all heads, on the prompts that were searched.

    `extent` is "smallest" if no smaller set keeps enough, "irreducible" if no one head can be dropped, and
    "unfinished" if the runs ran out before either was known.
    """

    heads: tuple[Head, ...]
    kept: float
    extent: Literal["smallest", "irreducible", "unfinished"]
    runs: int


class _OutOfRunsError(Exception):
    pass


def run_circuit(experiment: Experiment, heads: Sequence[Head], replacement: Replacement) -> np.ndarray:
    """The metric of each prompt with every head but these replaced. MLPs stay."""
    others = [head for head in all_heads(experiment.model) if head not in heads]
    return patch(experiment, others, replacement) if others else experiment.measure()


def find_circuit(
    experiment: Experiment, replacement: Replacement, keep: float = 0.95, max_runs: int = 500, patched: Any = None
) -> Circuit:
    """Bisect the heads ranked by their single effects, drop one at a time, then try every smaller set if runs remain.

    `patched` is the result of `patch_each_head` or `attribute_each_head`, if you have it. The metric may be a loss or
    a score. `kept` is optimistic, since the search chose the heads by it: confirm with `run_circuit` on new prompts.
    """
    require_range("keep", keep, 0.01, 1)
    require_range("max_runs", max_runs, 1)
    heads = all_heads(experiment.model)
    whole, bare = (float(run_circuit(experiment, chosen, replacement).mean()) for chosen in (heads, []))
    if not abs(bare - whole) > 1e-6 * max(abs(bare), abs(whole), 1e-6):
        raise LemmaLensError("Replacing every head leaves the metric as it is, so there is no circuit to find.")
    shares = {frozenset(heads): 1.0, frozenset[Head](): 0.0}

    def suffices(chosen: Sequence[Head]) -> bool:
        key = frozenset(chosen)
        if key not in shares:
            if len(shares) - 2 >= max_runs:
                raise _OutOfRunsError
            shares[key] = (bare - float(run_circuit(experiment, chosen, replacement).mean())) / (bare - whole)
        return shares[key] >= keep

    singles = patch_each_head(experiment, replacement) if patched is None else patched
    harm = (singles.mean(0).ravel() - whole) / (bare - whole)
    ranked = [heads[index] for index in np.argsort(-harm, kind="stable")]
    extent: Any = "unfinished"
    try:
        circuit = _drop_while_possible(_shortest_prefix(ranked, suffices), suffices)
        extent = "irreducible"
        smaller = range(1, len(circuit))
        if sum(math.comb(len(heads), size) for size in smaller) <= max_runs - (len(shares) - 2):
            any(suffices(chosen) for size in smaller for chosen in itertools.combinations(ranked, size))
            extent = "smallest"
    except _OutOfRunsError:
        pass
    best = min((key for key, share in shares.items() if share >= keep), key=lambda key: (len(key), -shares[key]))
    return Circuit(tuple(sorted(best)), shares[best], extent, len(shares) - 2)


def _shortest_prefix(ranked: list[Head], suffices: Callable[[Sequence[Head]], bool]) -> list[Head]:
    failing, passing = 0, len(ranked)
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if suffices(ranked[:middle]) else (middle, passing)
    return ranked[:passing]


def _drop_while_possible(circuit: list[Head], suffices: Callable[[Sequence[Head]], bool]) -> list[Head]:
    while True:
        before = circuit
        for head in reversed(before):
            if suffices(without := [other for other in circuit if other != head]):
                circuit = without
        if circuit == before:
            return circuit
