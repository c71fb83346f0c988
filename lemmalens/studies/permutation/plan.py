"""The sizes of the permutation study."""

from dataclasses import dataclass

PAPER = "Alur, Hays, Raghavan and Shah, arXiv 2509.24125"


@dataclass(frozen=True)
class Plan:
    """`n` and `v` size the compiled models, which run on every input; `d` sizes the hand-written and trained ones."""

    d: int
    disentangled_steps: int
    gpt2_steps: int
    gpt2_rate: float
    n: int = 4
    v: int = 2
    fresh_prompts: int = 4096


PRESETS = {"quick": Plan(4, 600, 800, 5e-3), "full": Plan(10, 2000, 6000, 3e-3)}
