"""Three models that predict the next byte of a text."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BYTES = 256
CONTEXT = 32
PADDING = 0


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.padding: Tensor | None = None  # of this pass, if the model masks it

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.padding is None:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            logits = query @ key.mT / query.shape[-1] ** 0.5
            mixed = logits.masked_fill(future | self.padding[:, None, None], -torch.inf).softmax(-1) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(up=nn.Linear(width, 4 * width), relu=nn.ReLU(), down=nn.Linear(4 * width, width))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))  # type: ignore[no-any-return]


class Transformer(nn.Module):
    def __init__(self, blocks: int = 2, width: int = 64, heads: int = 4, context: int = CONTEXT) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(blocks)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTES)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))  # type: ignore[no-any-return]


class PaddedTransformer(Transformer):
    """It masks padding by hand, as much real code does."""

    def forward(self, tokens: Tensor) -> Tensor:
        for module in self.modules():
            if isinstance(module, Attention):
                module.padding = tokens == PADDING
        return super().forward(tokens)


class Stack(nn.Module):
    """A multilayer perceptron or a causal convolutional net, over bytes given as one-hot floats."""

    def __init__(self, convolutional: bool, depth: int = 3, activation: type[nn.Module] = nn.ReLU) -> None:
        super().__init__()
        self.convolutional = convolutional
        layers: list[nn.Module] = []
        for size in (BYTES, *[64] * (depth - 1)):
            layer = nn.Conv1d(size, 64, 2, padding=1) if convolutional else nn.Linear(size, 64)
            layers += [layer, activation()]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(64, BYTES)

    def forward(self, x: Tensor) -> Tensor:
        if self.convolutional:
            return self.head(self.layers(x.mT)[..., : x.shape[1]].mT)  # type: ignore[no-any-return]
        return self.head(self.layers(x))  # type: ignore[no-any-return]
