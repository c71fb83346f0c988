"""A normalisation layer as centring, a scale, a gain and a bias, read from how it behaves.

Libraries name and parametrise these differently, and some fold them away; behaviour is the same everywhere.
"""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

# Large enough that the layer's epsilon is lost in rounding.
_LARGE = 1e3


@dataclass(frozen=True, eq=False)
class Norm:
    """x -> linear(x) / scale(x) + bias. `eps` is None if there is no normalisation."""

    centres: bool
    gain: Tensor
    bias: Tensor
    eps: float | None

    def linear(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return self._centred(x) * self.gain

    def scale(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        if self.eps is None:
            return torch.ones_like(x[..., :1])
        return (self._centred(x).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def _centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x


@torch.no_grad()
def read_norm(model: Any, module: nn.Module | None) -> Norm:
    zero = next(model.parameters()).new_zeros(model.cfg.d_model)
    if module is None or isinstance(module, nn.Identity):
        return Norm(False, zero + 1, zero, None)
    signs = zero + _LARGE
    signs[::2] *= -1
    bias, of_constant, of_signs = module(torch.stack([zero, zero + _LARGE, signs])[None])[0]
    centres = bool((of_constant - bias).abs().max() < 0.01 * (of_signs - bias).abs().max())
    plain = Norm(centres, zero + 1, zero, float(getattr(model.cfg, "eps", 1e-5)))
    return Norm(centres, (of_signs - bias) * plain.scale(signs) / plain.linear(signs), bias, plain.eps)
