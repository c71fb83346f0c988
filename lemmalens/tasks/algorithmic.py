"""Search and sorting tasks whose vocabulary does not depend on their size n, so one model can meet every size."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from lemmalens.core.errors import require_range
from lemmalens.tasks.base import Batch, Predictions, Task

MAX_SIZE = 4096


def distinct_draws(count: int, size: int, among: int, rng: np.random.Generator) -> Int[np.ndarray, "count size"]:
    """In each row, `size` different numbers below `among`, in random order."""
    return rng.random((count, among)).argsort(1)[:, :size]


class DeterminedTask(Task):
    """The prompt determines the answers, so the optimum makes no error."""

    def predictors(self, batch: Batch) -> dict[str, Predictions]:
        return {"bayes": np.eye(len(self.answers or ()))[batch.targets]}

    def optimal_risk(self) -> float:
        return 0.0


@dataclass(frozen=True)
class Induction(DeterminedTask):
    """Each of `keys` markers occurs once among n tokens. Then each is repeated: give the token that followed it."""

    name: ClassVar[str] = "induction"
    n: int = 8
    v: int = 8
    keys: int = 2

    def __post_init__(self) -> None:
        require_range("v", self.v, 2, MAX_SIZE)
        require_range("keys", self.keys, 1, MAX_SIZE // 2)
        require_range("n", self.n, 2 * self.keys, MAX_SIZE)

    @property
    def length(self) -> int:
        return self.n + self.keys

    @property
    def readout(self) -> Int[np.ndarray, " readout"]:
        return np.arange(self.n, self.length)

    @property
    def symbols(self) -> tuple[str, ...]:
        return (*self.answers, *(f"k{key}" for key in range(self.keys)))

    @property
    def answers(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.v)))

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        rows = np.arange(count)[:, None]
        text = rng.integers(self.v, size=(count, self.n))
        # Spreading sorted draws apart leaves a plain token after every marker.
        places = np.sort(distinct_draws(count, self.keys, self.n - self.keys, rng)) + np.arange(self.keys)
        text[rows, places] = self.v + distinct_draws(count, self.keys, self.keys, rng)
        asked = rng.permuted(places, axis=1)
        return Batch(np.hstack([text, text[rows, asked]]), text[rows, asked + 1])


@dataclass(frozen=True)
class StringMatch(DeterminedTask):
    """A pattern of m tokens, each marked with its place, then a text of n tokens: say wherever an occurrence ends.

    Three in four tokens of the text are drawn from the pattern, so that matches and near misses are both common.
    """

    name: ClassVar[str] = "string-match"
    n: int = 8
    m: int = 2
    v: int = 4

    def __post_init__(self) -> None:
        require_range("v", self.v, 2, 256)
        require_range("m", self.m, 1, 16)
        require_range("n", self.n, self.m, MAX_SIZE)

    @property
    def length(self) -> int:
        return self.m + self.n

    @property
    def readout(self) -> Int[np.ndarray, " readout"]:
        return np.arange(2 * self.m - 1, self.length)

    @property
    def symbols(self) -> tuple[str, ...]:
        marked = (f"p{place}:{value}" for place in range(self.m) for value in range(self.v))
        return (*map(str, range(self.v)), *marked)

    @property
    def answers(self) -> tuple[str, ...]:
        return ("no", "yes")

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        shape = (count, self.n)
        pattern = rng.integers(self.v, size=(count, self.m))
        from_pattern = np.take_along_axis(pattern, rng.integers(self.m, size=shape), axis=1)
        text = np.where(rng.random(shape) < 0.75, from_pattern, rng.integers(self.v, size=shape))
        matches = (np.lib.stride_tricks.sliding_window_view(text, self.m, axis=1) == pattern[:, None]).all(-1)
        return Batch(np.hstack([pattern + self.v * np.arange(1, self.m + 1), text]), matches.astype(np.int64))


@dataclass(frozen=True)
class SortDistinct(DeterminedTask):
    """n different numbers below v, a separator, and the same numbers in order, each predicted from those before."""

    name: ClassVar[str] = "sort-distinct"
    n: int = 8
    v: int = 64

    def __post_init__(self) -> None:
        require_range("v", self.v, 2, MAX_SIZE)
        require_range("n (at most v)", self.n, 1, self.v)

    @property
    def length(self) -> int:
        return 2 * self.n

    @property
    def readout(self) -> Int[np.ndarray, " readout"]:
        return np.arange(self.n, 2 * self.n)

    @property
    def symbols(self) -> tuple[str, ...]:
        return (*self.answers, ">")

    @property
    def answers(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.v)))

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        numbers = distinct_draws(count, self.n, self.v, rng)
        ordered = np.sort(numbers)
        return Batch(np.hstack([numbers, np.full((count, 1), self.v), ordered[:, :-1]]), ordered)


TASKS = (Induction, StringMatch, SortDistinct)
