"""The MLP's activation functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
}
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def activate(name: str, x: Float[Tensor, "*shape"], training: bool) -> Float[Tensor, "*shape"]:
    if training and name == "gelu_new" and x.requires_grad and x.device.type == "cpu":
        return _TrainingGelu.apply(x)
    return _ACTIVATIONS[name](x)


class _TrainingGelu(torch.autograd.Function):
    """GPT-2's GELU as x * sigmoid(u), keeping its slope for the backward pass.

    On a CPU, torch's kernel spends a quarter of a small model's training step on tanh, once in each direction.
    This has no second derivative, so only training uses it.
    """

    @staticmethod
    def forward(context: Any, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        slope = torch.addcmul(x.new_tensor(_LINEAR), x, x, value=_CUBIC)
        gate = (slope * x).sigmoid_()
        y = x * gate
        # du/dx times y, then gate + (1 - gate) times that.
        slope.mul_(3).sub_(2 * _LINEAR).mul_(y).lerp_(x.new_ones(()), gate)
        context.save_for_backward(slope)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return gradient * context.saved_tensors[0]
