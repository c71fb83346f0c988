"""A loaded model must give its source's outputs; converters and TransformerLens's bridge can both be silently wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lemmalens.core.errors import LemmaLensError

_LENGTH = 24


@dataclass(frozen=True)
class Sample:
    """A few random prompts with the source's outputs on them."""

    inputs: Tensor
    outputs: Tensor

    @property
    def tolerance(self) -> float:
        """float32 rounding grows with the outputs: GPT-2's logits are near -100."""
        return 1e-4 + 1e-5 * float(self.outputs.abs().max())

    @torch.no_grad()
    def difference(self, model: nn.Module) -> float:
        ours = model(self.inputs).cpu()
        if self.outputs.ndim == 2:  # a regression model answers at each x
            ours = ours[:, ::2, 0]
        # Without targets nanoGPT returns its last position alone.
        ours = ours[:, -self.outputs.shape[1] :]
        if ours.shape != self.outputs.shape:
            return torch.inf
        return float((ours - self.outputs).abs().nan_to_num(torch.inf, torch.inf).max())

    def require_agreement(self, model: Any, way_out: str) -> None:
        difference = self.difference(model)
        if not difference <= self.tolerance:
            raise LemmaLensError(
                f"The loaded model's outputs differ from its source's by {difference:.3g}, where {self.tolerance:.2g} "
                f"is allowed, so it would give wrong results; {way_out}."
            )
        model.metadata["source"] |= {"largest_difference": float(f"{difference:.1e}"), "assumptions": []}


@torch.no_grad()
def sample_of(source: nn.Module, n_ctx: int, d_vocab: int | None, d_input: int | None = None) -> Sample:
    generator, weight = torch.Generator().manual_seed(0), next(source.parameters())
    length = min(_LENGTH, n_ctx)
    if d_vocab is not None:
        inputs = torch.randint(d_vocab, (2, length), generator=generator)
        arguments = [inputs]
    else:
        # Each x is followed by its y, padded with zeros.
        inputs = torch.randn(2, length // 2 * 2, d_input or 1, generator=generator).to(weight.dtype)
        inputs[:, 1::2, 1:] = 0
        arguments = [inputs[:, ::2], inputs[:, 1::2, 0]]
    try:
        with _evaluating(source):
            outputs = source(*(argument.to(weight.device) for argument in arguments))
    except Exception as error:  # the user's own forward
        raise LemmaLensError(
            f"The module cannot be compared with its copy, as calling it raised {type(error).__name__}: {error}. "
            "Load its state_dict() instead."
        ) from error
    outputs = getattr(outputs, "logits", outputs)
    outputs = outputs if isinstance(outputs, Tensor) else outputs[0]
    return Sample(inputs, outputs.cpu())


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode
