"""The same forward pass without the rows and columns of weights that are all zero, which is nearly all of them.

The zeros are found anew at each call, so edited weights count. Directions come first: [direction, batch * pos].
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lemmalens.models.transformer import Transformer

Stream = Float[Tensor, "d_model token"]
# Entries of the widest activation in one pass.
_CHUNK = 500_000


class _Linear:
    """x W + b, on the span of directions that W reads and, unless `whole`, the span that it writes."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray | None = None, whole: bool = False) -> None:
        used = weight != 0
        self.reads = _span(used.any(1))
        self.writes = slice(None) if whole else _span(used.any(0) | (False if bias is None else bias != 0))
        self.weight = torch.from_numpy(np.ascontiguousarray(weight[self.reads][:, self.writes].T))
        self.bias = torch.from_numpy(bias[self.writes, None]) if bias is not None and bias.any() else None

    def __call__(self, x: Float[Tensor, "a token"]) -> Float[Tensor, "b token"]:
        y = self.weight @ x[self.reads]
        return y if self.bias is None else y.add_(self.bias)

    def add_to(self, stream: Stream, x: Float[Tensor, "a token"]) -> None:
        if isinstance(self.writes, slice) and self.bias is None:
            stream[self.writes].addmm_(self.weight, x[self.reads])
        else:
            stream[self.writes] += self(x)


def _span(used: np.ndarray) -> Any:
    """A slice costs no copy, so it is worth a few zeros."""
    found = np.flatnonzero(used)
    if len(found) and found[-1] - found[0] >= 1.5 * len(found):
        return found
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0)


def _arrays(module: Any) -> dict[str, np.ndarray]:
    return {name: weight.detach().numpy() for name, weight in module._parameters.items()}


class _Layer:
    def __init__(self, block: Any, length: int) -> None:
        attn, self.heads, self.mlp = _arrays(block.attn), [], None
        hidden = ~block.mask.allowed(length).T
        self.hidden = torch.from_numpy(hidden.copy()) if hidden.any() else None
        self.b_O = torch.from_numpy(attn["b_O"][:, None]) if attn["b_O"].any() else None
        for head, w_o in enumerate(attn["W_O"]):
            if (carried := w_o.any(1)).any():
                # The last row is the bias.
                q, k, v = (np.vstack([attn[f"W_{name}"][head], attn[f"b_{name}"][head]]) for name in "QKV")
                scored = q.any(0) & k.any(0)
                parts = (q[:, scored] / float(block.attn.attn_scale), k[:, scored], v[:, carried])
                self.heads.append(([_Linear(p[:-1], p[-1], whole=True) for p in parts], _Linear(w_o[carried])))
        if block.has_mlp:
            mlp = _arrays(block.mlp)
            self.mlp = _Linear(mlp["W_in"], mlp["b_in"], whole=True), _Linear(mlp["W_out"], mlp["b_out"])

    def apply(self, stream: Stream, shape: torch.Size) -> None:
        mixed = [(out, self._attend([part(stream) for part in parts], shape)) for parts, out in self.heads]
        for out, z in mixed:
            out.add_to(stream, z)
        if self.b_O is not None:
            stream += self.b_O
        if self.mlp:
            self.mlp[1].add_to(stream, self.mlp[0](stream).relu_())

    def _attend(self, projected: list[Tensor], shape: torch.Size) -> Float[Tensor, "d_head token"]:
        q, k, v = (x.view(len(x), *shape).transpose(0, 1) for x in projected)
        scores = torch.bmm(k.mT, q)
        if self.hidden is not None:
            scores.masked_fill_(self.hidden, -torch.inf)
        return torch.bmm(v, scores.softmax(1)).transpose(0, 1).flatten(1)


def run(model: Transformer, ids: Int[Tensor, "batch pos"], read_out: bool) -> Float[Tensor, "batch pos width"]:
    """Logits or final states of one stack with ReLU and no norm, on the CPU, for a batch with no padding."""
    length, cfg = ids.shape[1], model.cfg
    layers = [_Layer(block, length) for block in model.blocks]
    embedding, positions = model.W_E.T.contiguous(), model.W_pos[:length].T.contiguous()[:, None]
    unembed = _Linear(model.W_U.detach().numpy(), model.b_U.detach().numpy(), whole=True)
    results = []
    for chunk in ids.split(max(1, _CHUNK // (length * max(cfg.d_model, length, int(np.max(cfg.d_mlp)))))):
        stream = embedding.index_select(1, chunk.flatten())
        stream.view(-1, *chunk.shape).add_(positions)
        for layer in layers:
            layer.apply(stream, chunk.shape)
        result = unembed(stream) if read_out else stream
        results.append(result.T.contiguous().view(*chunk.shape, -1))
    return results[0] if len(results) == 1 else torch.cat(results)
