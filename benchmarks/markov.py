"""One training step of linear attention at d=5: the Gram form against the textbook form, and against n."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.harness import Ratio, cpu_seconds
from lemmalens.models.lsa import LinearAttention, lsa_for
from lemmalens.models.lsa_forms import gram_of, textbook
from lemmalens.tasks.markov import Markov

D, N, LONG_N, PROMPTS = 5, 100, 2000, 1000


def _seconds_per_step(
    model: LinearAttention, predict: Callable[[], torch.Tensor], targets: torch.Tensor, steps: int
) -> float:
    """Forward, backward and Adam."""
    optimiser = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def run() -> None:
        for _ in range(steps):
            optimiser.zero_grad()
            (predict() - targets).square().mean().backward()
            optimiser.step()

    return cpu_seconds(run) / steps


def _step_times(layers: int, n: int, forms: list[str]) -> list[float]:
    task = Markov(D, n)
    batch = task.sample(PROMPTS, np.random.default_rng(0))
    inputs, targets = (torch.tensor(array, dtype=torch.float32) for array in (batch.inputs, batch.targets))
    model, gram, query = lsa_for(task, layers, dtype="float32"), gram_of(inputs), inputs[:, -1, :-1].clone()
    ways = {
        "textbook": (lambda: textbook(model.matrices(), inputs)[:, -1], 2),
        "gram": (lambda: model.from_gram(gram, query), 40),
        "prompts": (lambda: model.from_gram(gram_of(inputs), query), 40),
    }
    return [_seconds_per_step(model, ways[form][0], targets, ways[form][1]) for form in forms]


def measure() -> list[Ratio]:
    torch.set_num_threads(1)
    ratios, peer = [], "the textbook form, with (n+1)^2 scores"
    for layers in (1, 3):
        slow, from_gram, from_prompts = _step_times(layers, N, ["textbook", "gram", "prompts"])
        name, sizes = f"LSA training step, depth {layers}", f"d={D}, n={N}, {PROMPTS:,} prompts, dense, float32"
        ratios += [
            Ratio(f"{name}, Gram matrices given", peer, from_gram, slow, 30, note=sizes),
            Ratio(f"{name}, forming them too", peer, from_prompts, slow, 30, note=sizes),
        ]
    (short,), (long,) = (_step_times(3, n, ["gram"]) for n in (N, LONG_N))
    note = "Gram matrices given. 1 means no growth with n; the goal leaves room for timing noise."
    return [*ratios, Ratio(f"LSA training step at n={LONG_N:,}", f"the same at n={N}", long, short, 0.8, note=note)]
