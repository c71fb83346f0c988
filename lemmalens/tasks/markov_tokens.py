"""The markov task for models that read tokens: the same chains, laid end to end, one state a token."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from jaxtyping import Float, Int

from lemmalens.tasks.base import Batch, Predictions, Task
from lemmalens.tasks.markov import Markov


@dataclass(frozen=True)
class MarkovTokens(Task):
    """The parameters are those of `Markov`. Chain i fills the d + 1 positions from i (d + 1), with no separator.

    The query's label is left out. Every state but a chain's first is a target, and the last target is that label.
    """

    name: ClassVar[str] = "markov-tokens"

    d: int = 3
    n: int = 10
    states: int = 2
    alpha: float | tuple[float, ...] = 1.0
    p: float | tuple[float, ...] | None = None
    g: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        self.chains.check_prompt_size()

    @cached_property
    def chains(self) -> Markov:
        """The same prompts with one chain a position."""
        return Markov(**self.parameters())

    @property
    def length(self) -> int:
        return (self.n + 1) * (self.d + 1) - 1

    @property
    def readout(self) -> Int[np.ndarray, " readout"]:
        return np.flatnonzero(np.arange(self.length) % (self.d + 1) != self.d)

    @property
    def symbols(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.states)))

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        return self.lay_out(self.chains.sample(count, rng))

    def lay_out(self, batch: Batch) -> Batch:
        """Prompts of `chains` as tokens."""
        tokens = batch.inputs.reshape(len(batch), -1).astype(np.int64)
        tokens[:, -1] = batch.targets[:, 0]
        return Batch(tokens[:, :-1].copy(), tokens[:, self.readout + 1], batch.hidden)

    def predictors(self, batch: Batch) -> dict[str, Predictions]:
        one_hot = np.eye(self.states)
        sources = batch.inputs[:, self.readout]
        moves = one_hot[sources][..., None] * one_hot[batch.targets][:, :, None]
        counts = moves.cumsum(1) - moves + self.chains.prior
        bayes = np.take_along_axis(counts, sources[..., None, None], axis=2)[:, :, 0]
        unigram = one_hot[batch.inputs].cumsum(1)[:, self.readout] + self.chains.prior.mean(0)
        laws = {"bayes": bayes, "unigram": unigram, "uniform": np.ones_like(bayes)}
        return {name: weights / weights.sum(-1, keepdims=True) for name, weights in laws.items()}

    def patterns(self, batch: Batch) -> dict[str, Float[np.ndarray, "batch query key"]]:
        previous = np.tile(np.eye(self.length, k=-1), (len(batch), 1, 1))
        follows = np.tril(batch.inputs[:, :, None] == np.roll(batch.inputs, 1, axis=1)[:, None])
        follows[:, :, :: self.d + 1] = False
        return {"previous_token": previous, "induction": follows / follows.sum(-1, keepdims=True).clip(min=1)}


TASKS = (MarkovTokens,)
