"""What a capture study runs: its presets, and the checks on a user's own experiment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lemmalens.core.errors import LemmaLensError, require_range
from lemmalens.core.masks import Mask
from lemmalens.tasks.base import Task
from lemmalens.tasks.registry import task as make_task

MAX_POSITIONS = 2048
MAX_SIZES = 12


@dataclass(frozen=True)
class Experiment:
    """One task at growing values of its parameter `size_parameter`. Training starts at the first."""

    task: str
    sizes: tuple[int, ...]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    mask: str = "causal"
    size_parameter: str = "n"

    def parameters_at(self, size: int) -> dict[str, Any]:
        return {**self.parameters, self.size_parameter: size}

    def at(self, size: int) -> Task:
        return make_task(self.task, **self.parameters_at(size))

    def check(self) -> None:
        Mask.parse(self.mask)
        if self.size_parameter in self.parameters:
            raise LemmaLensError(f"{self.size_parameter} is the size, which grows; give its values with --sizes.")
        require_range("The number of sizes", len(self.sizes), 2, MAX_SIZES)
        if self.sizes[0] < 1 or list(self.sizes) != sorted(set(self.sizes)):
            raise LemmaLensError("The sizes must be positive and rising, such as 8,16,32,64.")
        try:
            tasks = [self.at(size) for size in self.sizes]
        except LemmaLensError as error:
            if f"parameter {self.size_parameter!r}" not in str(error):
                raise
            raise LemmaLensError(f"{error} Name the one that grows with --size-parameter.") from error
        if tasks[0].answers is None:
            raise LemmaLensError(f"{self.task} has numbers for answers; capture counts wrong classes.")
        if len({(task.symbols, task.d_input, task.answers) for task in tasks}) > 1:
            raise LemmaLensError(
                f"The tokens or answers of {self.task} change with {self.size_parameter}, so one model cannot meet "
                "every size; use a task whose vocabulary is fixed."
            )
        require_range("The longest prompt", max(task.length for task in tasks), 1, MAX_POSITIONS)


@dataclass(frozen=True)
class Plan:
    """`first_steps` is the budget at the first size; `steps` at each later one, and for the control from scratch."""

    experiments: tuple[Experiment, ...]
    seeds: int
    control_seeds: int
    first_steps: int
    steps: int
    error: float = 0.05
    layers: int = 2
    width: int = 32
    heads: int = 2

    def check(self) -> None:
        require_range("--seeds", self.seeds, 1, 200)
        require_range("--first-steps", self.first_steps, 1, 1_000_000)
        require_range("--steps", self.steps, 1, 1_000_000)
        require_range("--layers", self.layers, 1, 48)
        require_range("--heads", self.heads, 1, 64)
        require_range("--width", self.width, 2, 2048)
        if not 0 < self.error < 1:
            raise LemmaLensError(f"--error must lie between 0 and 1, but is {self.error}.")
        if self.width % (2 * self.heads):
            raise LemmaLensError("A rotary code needs a --width that is a multiple of twice --heads.")
        for experiment in self.experiments:
            experiment.check()


PRESETS = {
    "quick": Plan(
        (
            Experiment("induction", (4, 8, 16, 32), {"keys": 2}),
            Experiment("string-match", (4, 8, 16, 32)),
            Experiment("sort-distinct", (2, 4, 8, 16), {"v": 24}),
            Experiment("reachability", (2, 4, 8, 16), {"v": 16}, mask="full"),
        ),
        seeds=5,
        control_seeds=1,
        first_steps=300,
        steps=60,
    ),
    "full": Plan(
        (
            Experiment("induction", (8, 16, 32, 64, 128), {"keys": 4}),
            Experiment("string-match", (8, 16, 32, 64, 128)),
            Experiment("sort-distinct", (4, 8, 16, 32), {"v": 48}),
            Experiment("reachability", (4, 6, 8, 16, 32), {"v": 32}, mask="full"),
        ),
        seeds=6,
        control_seeds=2,
        first_steps=1200,
        steps=200,
    ),
}
