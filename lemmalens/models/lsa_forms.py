"""Ways to compute a stack of linear self-attention layers, Z <- Z + P Z M (Z'QZ) / n, for many seeds at once."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

Matrices = Sequence[tuple[Float[Tensor, "seed row row"], Float[Tensor, "seed row row"]]]  # (P, Q) by layer
Factors = Sequence[tuple[Float[Tensor, "seed row"], Float[Tensor, "seed row d"]]]  # (b, A) by layer

_FEW_ROWS = 8  # up to here, a BLAS call for each prompt costs more than its arithmetic
_CACHED_TERMS = 2**20  # past this, the terms of a product no longer fit in the processor's cache


def gram_of(inputs: Float[Tensor, "batch pos row"]) -> Float[Tensor, "batch row row"]:
    context = inputs[:, :-1]
    count, n, rows = context.shape
    if rows > _FEW_ROWS:
        return context.mT @ context / n
    # Two positions side by side fill the processor's vectors; the diagonal blocks are the even and the odd sums.
    pairs = context[:, : n - n % 2].reshape(count, n // 2, 2 * rows)
    blocks = torch.bmm(pairs.mT, pairs)
    total = blocks[:, :rows, :rows] + blocks[:, rows:, rows:]
    if n % 2:
        total = total.addcmul(context[:, -1, :, None], context[:, -1, None])
    return total / n


def textbook(layers: Matrices, inputs: Float[Tensor, "batch pos row"]) -> Float[Tensor, "batch pos seed"]:
    """The definition, with its (n + 1)^2 scores. The other forms are tested and timed against it."""
    n = inputs.shape[1] - 1
    context = (torch.arange(n + 1, device=inputs.device) < n).to(inputs.dtype)
    Z = inputs.mT[None]
    for P, Q in layers:
        Z = Z + (P[:, None] @ Z * context) @ (Z.mT @ Q[:, None] @ Z) / n
    return Z[:, :, -1].permute(1, 2, 0)


def dense_readout(layers: Matrices, gram: Float[Tensor, "batch row row"]) -> Float[Tensor, "batch seed row"]:
    """The vector r such that a column z leaves the stack with the label r.z.

    A layer multiplies every column by T = I + PGQ, and so turns G into TGT'. Nothing here depends on n.
    """
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    *inner, (last_P, last_Q) = layers
    # With prompts along the last axis, arithmetic on tiny matrices is vectorised across them.
    current = gram.permute(1, 2, 0).contiguous()[None]
    transitions: list[Tensor] = []
    for P, Q in inner:
        if transitions:
            current = _product(_product(transitions[-1], current), transitions[-1].transpose(1, 2))
        pulled = (P @ current.flatten(2)).unflatten(2, current.shape[2:])
        transitions.append(identity[..., None] + Q.mT[:, None] @ pulled)
    # Only the last row of the last layer is read, so its TGT' is applied to that row and never formed.
    row = (last_P[:, -1, :, None, None] * (transitions[-1] if inner else current)).sum(1, keepdim=True)
    if inner:
        row = _product(_product(row, current), transitions[-1].transpose(1, 2))
    readout = identity[-1, :, None] + last_Q.mT[:, None] @ row
    for T in reversed(transitions):
        readout = _product(readout, T)
    return readout[:, 0].permute(2, 0, 1)


def _product(
    left: Float[Tensor, "#seed out row batch"], right: Float[Tensor, "#seed row row batch"]
) -> Float[Tensor, "seed out row batch"]:
    """The matrix product for each seed and prompt."""
    if left.shape[1] > _FEW_ROWS or left.numel() * left.shape[1] > _CACHED_TERMS:
        return torch.einsum("sijb,sjkb->sikb", left, right)
    return (left[:, :, :, None] * right[:, None]).sum(2)


def structured_readout(layers: Factors, gram: Float[Tensor, "batch row row"]) -> Float[Tensor, "batch seed d"]:
    """The vector v such that the stack adds v.x to the label of a column (x, y).

    Such layers change labels only, so G is never updated: it is UGU', where U is I but for its last row (v, 1).
    """
    (b, A), *rest = layers
    v = (gram @ b.T).permute(2, 0, 1) @ A
    for b, A in rest:
        label_row = torch.nn.functional.pad(v, (0, 1), value=1.0)
        spread = torch.nn.functional.pad(b[:, :-1], (0, 1))[:, None] + b[:, None, -1:] * label_row  # U'b
        pulled = (spread.transpose(0, 1) @ gram).transpose(0, 1)
        v = v + pulled[..., :-1] @ A[:, :-1] + (pulled * label_row).sum(-1, keepdim=True) * A[:, None, -1]
    return v.transpose(0, 1)
