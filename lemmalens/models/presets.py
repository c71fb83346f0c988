"""Untrained models that fit a task."""

from typing import Any

from lemmalens.core.errors import LemmaLensError, require_range
from lemmalens.models.config import TransformerConfig
from lemmalens.models.transformer import Transformer
from lemmalens.tasks.base import Task


def gpt2_for(
    task: Task, layers: int = 2, width: int = 32, heads: int = 1, seed: int = 0, **changes: Any
) -> Transformer:
    """A random GPT-2 whose inputs are the task's and whose outputs are its answers, or one number.

    `changes` replace fields of the configuration, such as `mask="full"` or `d_mlp=0`.
    """
    require_range("The number of heads", heads, 1)
    if width % heads:
        raise LemmaLensError(f"The width, {width}, must be a multiple of the number of heads, {heads}.")
    fields: dict[str, Any] = {
        "n_layers": layers,
        "d_model": width,
        "n_heads": heads,
        "d_head": width // heads,
        "d_mlp": 4 * width,
        "n_ctx": task.length,
        "d_vocab": None if task.symbols is None else len(task.symbols),
        "d_input": task.d_input,
        "d_vocab_out": 1 if task.answers is None else len(task.answers),
        "output": "numbers" if task.answers is None else "logits",
    }
    return Transformer(TransformerConfig(**(fields | changes))).randomise(seed)
