"""The same forward pass without the rows and columns of weights that are all zero, which is nearly all of them.

The zeros are found anew at each call, so edited weights count. Directions come first: [direction, batch * pos].
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lemmalens.models.transformer import Transformer

Stream = Float[Tensor, "d_model token"]
# Positions in one pass, so that the stream stays in the processor's cache.
_CHUNK = 2048


class _Linear:
    """y = x W + b on the inputs that W reads, for the listed outputs."""

    def __init__(self, weight: Float[Tensor, "a b"], bias: Float[Tensor, " b"], outputs: Int[Tensor, " out"]) -> None:
        weight = weight[:, outputs]
        self.outputs, self.inputs = outputs, _used(weight.T)
        self.weight, self.bias = weight[self.inputs].T.contiguous(), bias[outputs, None]
        self.has_bias = bool(self.bias.any())

    def __call__(self, x: Float[Tensor, "a token"]) -> Float[Tensor, "out token"]:
        y = self.weight @ (x if len(self.inputs) == len(x) else x.index_select(0, self.inputs))
        return y.add_(self.bias) if self.has_bias else y


def _used(weight: Float[Tensor, "a b"], bias: Float[Tensor, " b"] | None = None) -> Int[Tensor, " used"]:
    sizes = weight.abs().sum(0)
    return (sizes if bias is None else sizes + bias.abs()).nonzero()[:, 0]


def _writer(weight: Float[Tensor, "a d_model"], bias: Float[Tensor, " d_model"] | None = None) -> _Linear:
    return _Linear(weight, weight.new_zeros(weight.shape[1]) if bias is None else bias, _used(weight, bias))


class _Layer:
    def __init__(self, block: Any, length: int) -> None:
        attn, self.heads = block.attn, []
        self.hidden = ~torch.from_numpy(block.mask.allowed(length)).T.to(attn.W_Q.device)
        self.b_O = attn.b_O[:, None] if attn.b_O.any() else None
        for head, w_o in enumerate(attn.W_O):
            if len(carried := _used(w_o.T)):
                scored = _used(attn.W_Q[head], attn.b_Q[head])
                query = _Linear(attn.W_Q[head] / attn.attn_scale, attn.b_Q[head] / attn.attn_scale, scored)
                key, value = (
                    _Linear(attn.W_K[head], attn.b_K[head], scored),
                    _Linear(attn.W_V[head], attn.b_V[head], carried),
                )
                self.heads.append((query, key, value, _writer(w_o[carried])))
        self.mlp = None
        if block.has_mlp:
            units = _used(block.mlp.W_out.T)
            self.mlp = _Linear(block.mlp.W_in, block.mlp.b_in, units), _writer(block.mlp.W_out[units], block.mlp.b_out)

    def apply(self, stream: Stream, batch: int) -> None:
        mixed = [(out, self._attend(*(part(stream) for part in parts), batch)) for *parts, out in self.heads]
        for out, z in mixed:
            stream.index_add_(0, out.outputs, out(z))
        if self.b_O is not None:
            stream += self.b_O
        if self.mlp:
            into, out = self.mlp
            stream.index_add_(0, out.outputs, out(into(stream).relu_()))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, batch: int) -> Float[Tensor, "d_head token"]:
        q, k, v = (x.unflatten(1, (batch, -1)).transpose(0, 1) for x in (q, k, v))
        # With keys first, the softmax runs along long contiguous rows.
        scores = (k.mT @ q).transpose(0, 1).contiguous()
        if self.hidden.any():
            scores.masked_fill_(self.hidden[:, None], -torch.inf)
        return (v @ scores.softmax(0).transpose(0, 1)).transpose(0, 1).flatten(1)


def final_states(model: Transformer, ids: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_model"]:
    """For one stack with ReLU and no norm, on a batch with no padding."""
    length = ids.shape[1]
    layers, embedding = [_Layer(block, length) for block in model.blocks], model.W_E.T.contiguous()
    states = embedding.new_empty(len(embedding), *ids.shape)
    size = max(1, _CHUNK // length)
    for start in range(0, len(ids), size):
        chunk = ids[start : start + size]
        stream = embedding.index_select(1, chunk.flatten())
        stream.unflatten(1, chunk.shape).add_(model.W_pos[:length].T[:, None])
        for layer in layers:
            layer.apply(stream, len(chunk))
        states[:, start : start + size] = stream.unflatten(1, chunk.shape)
    return states.permute(1, 2, 0)
