"""Inverse permutation as Alur et al. pose it: from the rows of P and of Z = PY, recover the d x d matrix Y."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from jaxtyping import Float, Int


@dataclass(frozen=True)
class PermutationMatrices:
    """Rows are P, Z and `scratch` zero rows. Scratch rows come with one zero row, BOS, in front.

    Not a `Task`, since each target is a whole row. Under a causal mask Y is read at the last d rows, which see the
    most; with no mask it is read at the first d, where the paper's construction leaves it.
    """

    d: int
    mask: str
    scratch: int = 0

    @property
    def bos(self) -> bool:
        return self.scratch > 0

    @property
    def length(self) -> int:
        return self.bos + 2 * self.d + self.scratch

    @property
    def readout(self) -> slice:
        start = int(self.bos) if self.mask == "full" else self.length - self.d
        return slice(start, start + self.d)

    def draw(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, "batch d"], Float[np.ndarray, "batch d d"]]:
        """Uniform permutations, and matrices Y of fair bits."""
        permutations = rng.permuted(np.tile(np.arange(self.d), (count, 1)), axis=1)
        return permutations, rng.integers(2, size=(count, self.d, self.d), dtype=np.uint8).astype(np.float32)

    def rows(
        self, permutations: Int[np.ndarray, "batch d"], y: Float[np.ndarray, "batch d d"]
    ) -> Float[np.ndarray, "batch pos d"]:
        p = np.eye(self.d, dtype=y.dtype)[permutations]
        return np.pad(np.concatenate([p, p @ y], axis=1), ((0, 0), (int(self.bos), self.scratch), (0, 0)))

    def least_losses(self, permutations: Int[np.ndarray, "batch d"]) -> Float[np.ndarray, " batch"]:
        """The optimum's loss on each prompt: it answers 1/2 for every bit of a row that comes after its read-out."""
        if self.mask == "full":
            return np.zeros(len(permutations))
        return (np.arange(self.d) - permutations > self.scratch).sum(1) / 4

    @property
    def floor(self) -> Fraction:
        """The least expected squared error, summed over a row: m(m + 1)/(8d), with m = d - 1 - scratch."""
        m = 0 if self.mask == "full" else max(0, self.d - 1 - self.scratch)
        return Fraction(m * (m + 1), 8 * self.d)
