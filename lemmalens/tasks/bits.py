"""Two functions of a string of bits: parity, which every bit can flip, and majority, which few can."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from lemmalens.core.errors import LemmaLensError, require_range
from lemmalens.tasks.base import Batch, Predictions, Task

MAX_LISTED_BITS = 22


@dataclass(frozen=True)
class _BitFunction(Task):
    n: int = 8

    def __post_init__(self) -> None:
        require_range("n", self.n, 1, 4096)

    @abstractmethod
    def _answer(self, ones: Int[np.ndarray, "batch 1"]) -> np.ndarray: ...

    @property
    def length(self) -> int:
        return self.n

    @property
    def readout(self) -> Int[np.ndarray, " readout"]:
        return np.array([self.n - 1])

    @property
    def symbols(self) -> tuple[str, ...]:
        return ("0", "1")

    @property
    def input_count(self) -> int:
        return 2**self.n

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        return self._batch(rng.integers(2, size=(count, self.n)))

    def enumerate(self) -> Batch:
        if self.n > MAX_LISTED_BITS:
            raise LemmaLensError(f"{self.name} lists its inputs up to n={MAX_LISTED_BITS}; sample it instead.")
        return self._batch(np.arange(2**self.n)[:, None] >> np.arange(self.n)[::-1] & 1)

    def predictors(self, batch: Batch) -> dict[str, Predictions]:
        return {"bayes": np.eye(2)[batch.targets]}

    def optimal_risk(self) -> float:
        return 0.0

    def _batch(self, bits: Int[np.ndarray, "batch pos"]) -> Batch:
        return Batch(bits, self._answer(bits.sum(1, keepdims=True)).astype(np.int64))


@dataclass(frozen=True)
class Parity(_BitFunction):
    """At the last of n bits, answer 1 if the number of ones is odd."""

    name: ClassVar[str] = "parity"

    def _answer(self, ones: Int[np.ndarray, "batch 1"]) -> np.ndarray:
        return ones % 2


@dataclass(frozen=True)
class Majority(_BitFunction):
    """At the last of n bits, answer 1 if more than half are ones."""

    name: ClassVar[str] = "majority"

    def _answer(self, ones: Int[np.ndarray, "batch 1"]) -> np.ndarray:
        return 2 * ones > self.n


TASKS = (Parity, Majority)
