"""Check what a user passes to a model."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lemmalens.core.errors import LemmaLensError


def checked_inputs(
    inputs: Any, d_vocab: int | None, d_input: int | None, like: Tensor
) -> Int[Tensor, "batch pos"] | Float[Tensor, "batch pos d_input"]:
    """Token ids, or vectors of the dtype of `like`, on its device. A single prompt gains a batch axis."""
    wanted = "token ids [batch, pos]" if d_vocab else f"vectors [batch, pos, {d_input}]"
    try:
        tensor = torch.as_tensor(inputs, dtype=None if d_vocab else like.dtype, device=like.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LemmaLensError(f"The model takes {wanted}, but this input is no such array ({error}).") from error
    axes = 2 if d_vocab else 3
    tensor = tensor[None] if tensor.ndim == axes - 1 else tensor
    fits = not tensor.is_floating_point() if d_vocab else tensor.shape[-1:] == (d_input,)
    if tensor.ndim != axes or not fits or tensor.numel() == 0:
        raise LemmaLensError(f"The model takes {wanted}, but got {tensor.dtype} of shape {tuple(tensor.shape)}.")
    if d_vocab is None:
        return tensor
    for token in (int(tensor.min()), int(tensor.max())):
        if not 0 <= token < d_vocab:
            raise LemmaLensError(f"The token id {token} is outside the vocabulary, 0 to {d_vocab - 1}.")
    return tensor.long()


def checked_padding(attention_mask: Any, inputs: Tensor) -> Bool[Tensor, "batch pos"]:
    mask = torch.atleast_2d(torch.as_tensor(attention_mask, device=inputs.device))
    if mask.shape != inputs.shape[:2] or ((mask != 0) & (mask != 1)).any():
        raise LemmaLensError(
            f"attention_mask must have shape {tuple(inputs.shape[:2])}, with 1 at real tokens and 0 at padding; "
            f"it has shape {tuple(mask.shape)}. Other masks belong in the model's configuration."
        )
    return mask.bool()
