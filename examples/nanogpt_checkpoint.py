"""Train a small GPT on two-state Markov chains and save it as nanoGPT's train.py does: out/ckpt.pt.

It stands in for your own training run, and uses nothing from lemmalens. The states are the tokens 1 and 2, and
every sequence starts with the token 0.
"""

from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


class GPT(nn.Module):
    """nanoGPT's tensor names and arithmetic: nn.Linear layers, the exact GELU, and tied embeddings."""

    def __init__(self, **model_args):
        super().__init__()
        self.config = args = SimpleNamespace(**model_args)
        width = args.n_embd

        def pair(first, inner, last):
            return nn.ModuleDict(
                {first: nn.Linear(width, inner, args.bias), "c_proj": nn.Linear(last, width, args.bias)}
            )

        def layer():
            norms = {name: nn.LayerNorm(width, bias=args.bias) for name in ("ln_1", "ln_2")}
            parts = {"attn": pair("c_attn", 3 * width, width), "mlp": pair("c_fc", 4 * width, 4 * width)}
            return nn.ModuleDict(norms | parts)

        self.transformer = nn.Module()
        self.transformer.wte = nn.Embedding(args.vocab_size, width)
        self.transformer.wpe = nn.Embedding(args.block_size, width)
        self.transformer.h = nn.ModuleList(layer() for _ in range(args.n_layer))
        self.transformer.ln_f = nn.LayerNorm(width, bias=args.bias)
        self.lm_head = nn.Linear(width, args.vocab_size, bias=False)
        self.lm_head.weight = self.transformer.wte.weight
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.8 / width**0.5)

    def forward(self, tokens, targets=None):
        """Logits and the loss. Without targets, only the last position's logits."""
        body = self.transformer
        stream = body.wte(tokens) + body.wpe.weight[: tokens.shape[1]]
        for layer in body.h:
            packed = layer.attn.c_attn(layer.ln_1(stream)).unflatten(-1, (3, self.config.n_head, -1))
            mixed = F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), is_causal=True)
            stream = stream + layer.attn.c_proj(mixed.transpose(1, 2).flatten(2))
            stream = stream + layer.mlp.c_proj(F.gelu(layer.mlp.c_fc(layer.ln_2(stream))))
        logits = self.lm_head(body.ln_f(stream))
        if targets is None:
            return logits[:, -1:], None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def chains(count, length):
    """Each chain has its own kernel, with uniform rows."""
    to_one = torch.rand(count, 2)
    states = [torch.randint(2, (count, 1))]
    for _ in range(length - 1):
        states.append(to_one.gather(1, states[-1]).bernoulli().long())
    return F.pad(torch.cat(states, dim=1) + 1, (1, 0))


def main(steps=600):
    torch.manual_seed(0)
    model_args = {"n_layer": 2, "n_head": 1, "n_embd": 16, "block_size": 17, "bias": False, "vocab_size": 3}
    model = GPT(**model_args)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for tokens in chains(48 * steps, model_args["block_size"]).split(48):
        _, loss = model(tokens[:, :-1], tokens[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    Path("out").mkdir(exist_ok=True)
    checkpoint = {"model": model.state_dict(), "optimizer": optimiser.state_dict(), "model_args": model_args}
    torch.save(checkpoint | {"iter_num": steps, "best_val_loss": loss.detach(), "config": {}}, "out/ckpt.pt")


if __name__ == "__main__":
    main()
