"""Ways to compute a stack of linear self-attention layers, Z <- Z + P Z M (Z'QZ) / n, for many seeds at once."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

Matrices = Sequence[tuple[Float[Tensor, "seed row row"], Float[Tensor, "seed row row"]]]  # (P, Q) by layer
Factors = Sequence[tuple[Float[Tensor, "seed row"], Float[Tensor, "seed row d"]]]  # (b, A) by layer


def gram_of(inputs: Float[Tensor, "batch pos row"]) -> Float[Tensor, "batch row row"]:
    context = inputs[:, :-1]
    return context.mT @ context / context.shape[1]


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
    current = gram[None]
    transitions = []
    for P, Q in inner:
        T = identity + P[:, None] @ current @ Q[:, None]
        current = T @ current @ T.mT
        transitions.append(T)
    # Only the last row of the last layer is read.
    pulled = (last_P[:, None, -1:] @ current)[:, :, 0] if inner else (gram @ last_P[:, -1].T).permute(2, 0, 1)
    readout = identity[-1] + pulled @ last_Q
    for T in reversed(transitions):
        readout = (readout[:, :, None] @ T)[:, :, 0]
    return readout.transpose(0, 1)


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
