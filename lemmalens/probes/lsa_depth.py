"""Depth as preconditioned descent: the regression weights that each layer of linear attention implies.

After l layers the output is -w_l.x. With r = y - w.x, t the last input, s = r + t w_last, and means over the context,

    R1 = (-x (w.x), r^2 / 2)        R2 = (x (t w_last^2 / 2 - s w_last), r^3 / (3t), or -s^2 w_last where t = 0),

a structured layer with A = -[B; a'] takes the step w' <- w' - b'(dR1/dw B + dR2/dw_last a').
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lemmalens.models.lsa import LinearAttention


@dataclass(frozen=True)
class Descent:
    """By stage, from before the first layer to after the last. `step_errors` compares each layer's step with the
    formula, as a share of max(1, |w|); it is None unless every layer is structured."""

    weights: Float[np.ndarray, "stage batch d"]
    R1: Float[np.ndarray, "stage batch row"]
    R2: Float[np.ndarray, "stage batch row"]
    step_errors: Float[np.ndarray, "layer batch"] | None


def trace_descent(model: LinearAttention, inputs: Float[np.ndarray, "batch pos row"]) -> Descent:
    """In double precision, whatever the model's own."""
    matrices = [
        torch.stack([matrix[0] for matrix in part]).detach().cpu() for part in zip(*model.matrices(), strict=True)
    ]
    P, Q = matrices
    structured = not (P[:, :-1].any() or Q[:, :, -1].any())
    model = LinearAttention.from_weights(P, Q)
    prompts = torch.as_tensor(inputs, dtype=torch.float64)
    weights, context = implied_weights(model, prompts), prompts[:, :-1]
    R1, R2 = (torch.stack(part).numpy() for part in zip(*(objectives(context, w) for w in weights), strict=True))
    errors = None
    if structured:
        layers = zip(weights, model.factors(), strict=False)
        stepped = torch.stack([_step(context, w, b[0].detach(), A[0].detach()) for w, (b, A) in layers])
        errors = ((stepped - weights[1:]).norm(dim=-1) / weights[1:].norm(dim=-1).clamp(min=1)).numpy()
    return Descent(weights.numpy(), R1, R2, errors)


@torch.no_grad()
def implied_weights(model: LinearAttention, inputs: Float[Tensor, "batch pos row"]) -> Float[Tensor, "stage batch d"]:
    """From the residual stream alone. The output is linear in the query, so asking for each unit vector gives w."""
    names = ["blocks.0.hook_resid_pre", *(f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers))]
    entries = []
    for unit in torch.eye(model.cfg.d + 1, dtype=inputs.dtype)[:-1]:
        asked = inputs.clone()
        asked[:, -1] = unit
        cache = model.run_with_cache(asked, names_filter=names)[1]
        entries.append(torch.stack([-cache[name][:, -1, -1] for name in names]))
    return torch.stack(entries, -1)


def objectives(
    context: Float[Tensor, "batch chain row"], w: Float[Tensor, "batch d"]
) -> tuple[Float[Tensor, "batch row"], Float[Tensor, "batch row"]]:
    x, y, t, last = context[..., :-1], context[..., -1:], context[..., -2:-1], w[:, None, -1:]
    fitted = x @ w[:, :, None]
    r = y - fitted
    s = r + t * last
    cubic = torch.where(t != 0, r**3 / (3 * torch.where(t != 0, t, 1)), -(s**2) * last)
    R1 = torch.cat([-x * fitted, r**2 / 2], -1)
    R2 = torch.cat([x * (t * last**2 / 2 - s * last), cubic], -1)
    return R1.mean(1), R2.mean(1)


def _step(
    context: Float[Tensor, "batch chain row"],
    w: Float[Tensor, "batch d"],
    b: Float[Tensor, " row"],
    A: Float[Tensor, "row d"],
) -> Float[Tensor, "batch d"]:
    """The derivatives come from autograd, so nothing here repeats the model's own arithmetic."""
    with torch.enable_grad():
        moving = w.clone().requires_grad_()
        first, second = (
            torch.autograd.grad((R @ b).sum(), moving, retain_graph=True)[0] for R in objectives(context, moving)
        )
    return w + first @ A[:-1] + second[:, -1:] * A[-1]
