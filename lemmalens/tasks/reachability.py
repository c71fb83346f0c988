"""A graph task whose paths grow with its size."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from lemmalens.core.errors import require_range
from lemmalens.tasks.algorithmic import DeterminedTask, distinct_draws
from lemmalens.tasks.base import Batch


@dataclass(frozen=True)
class Reachability(DeterminedTask):
    """n nodes, named below v, form two directed paths of equal length that end in the sinks A and B.

    Each position holds one edge, as the one-hot vectors of its source and its target; edges come in random order.
    At every edge, say which sink it leads to. An answer may depend on later edges, so use the mask "full".
    """

    name: ClassVar[str] = "reachability"
    n: int = 4
    v: int = 32

    def __post_init__(self) -> None:
        require_range("v", self.v, 2, 1024)
        require_range("n (at most v)", self.n, 2, self.v)

    @property
    def length(self) -> int:
        return self.n

    @property
    def readout(self) -> Int[np.ndarray, " readout"]:
        return np.arange(self.n)

    @property
    def d_input(self) -> int:
        return 2 * self.v + 2

    @property
    def answers(self) -> tuple[str, ...]:
        return ("A", "B")

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        # Node i points to node i - 2, so even nodes lead to A and odd ones to B.
        sources = distinct_draws(count, self.n, self.v, rng)
        targets = np.hstack([np.tile([self.v, self.v + 1], (count, 1)), sources[:, :-2]])
        order = distinct_draws(count, self.n, self.n, rng)
        sources, targets = (np.take_along_axis(nodes, order, axis=1) for nodes in (sources, targets))
        edges = np.concatenate([np.eye(self.v)[sources], np.eye(self.v + 2)[targets]], axis=-1)
        return Batch(edges, order % 2)


TASKS = (Reachability,)
