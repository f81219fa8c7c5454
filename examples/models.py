"""A small GPT over bytes, with or without experts."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BYTES, HEAD_WIDTH = 256, 32


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(functional.gelu(self.up(x)), self.down.weight)


class Mixture(nn.Module):
    """Each token takes two experts. They are separate matrices, as torch.optim.Muon needs."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.up = nn.ModuleList(nn.Linear(width, 2 * width, bias=False) for _ in range(count))
        self.down = nn.ModuleList(nn.Linear(2 * width, width, bias=False) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).softmax(-1)
        shares = scores * (scores >= scores.topk(2).values[..., -1:])
        # At this size it is quickest to run every expert, and give the others no share.
        hidden = functional.gelu(functional.linear(x, torch.cat(list(self.up.parameters()))))
        hidden = hidden.view(*shares.shape, -1) * shares[..., None].to(hidden.dtype)
        return functional.linear(hidden.flatten(-2), torch.cat(list(self.down.parameters()), 1))


class Layer(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = Mixture(width, experts) if experts else FeedForward(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(-2))
        return x.add(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, context: int, experts: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(BYTES, width), nn.Embedding(context, width)
        self.layers = nn.Sequential(*(Layer(width, experts) for _ in range(layers)))
        self.norm, self.lm_head = nn.LayerNorm(width), nn.Linear(width, BYTES, bias=False)
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte after the first, in nats."""
        x = self.layers(self.wte(text[:, :-1]) + self.wpe.weight)
        logits = self.lm_head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
