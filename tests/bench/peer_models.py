"""dshost's shipped models in PyTorch, with the same weight names, and their data in memory."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from work import WINDOW_TOKENS, Work

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(784, 256), nn.Linear(256, 128), nn.Linear(128, 10)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        hidden = self.fc2(self.fc1(images).relu_()).relu_()
        return functional.cross_entropy(self.fc3(hidden), labels)


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
        self.fc1, self.fc2 = nn.Linear(3136, 128), nn.Linear(128, 10)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = images.view(-1, 1, 28, 28).to(memory_format=torch.channels_last)
        for convolution in (self.conv1, self.conv2):
            x = functional.max_pool2d(convolution(x), 2).relu()
        return functional.cross_entropy(self.fc2(self.fc1(x.flatten(1)).relu_()), labels)


class Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).view(*x.shape[:2], -1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": Projection(width, 3 * width), "c_proj": Projection(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": Projection(width, 4 * width), "c_proj": Projection(4 * width, width)}
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attn["c_attn"](self.ln_1(x)).chunk(3, 2)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attn["c_proj"](mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        return torch.add(x, self.mlp["c_proj"](hidden))


class Transformer(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.wte = nn.Embedding(work.vocabulary, work.width)
        self.wpe = nn.Embedding(work.context, work.width)
        self.h = nn.Sequential(*(Block(work.width, work.heads) for _ in range(work.layers)))
        self.ln_f = nn.LayerNorm(work.width)


class Gpt(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.transformer = Transformer(work)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        parts = self.transformer
        features = parts.h(parts.wte(inputs) + parts.wpe.weight[: inputs.size(1)])
        logits = functional.linear(parts.ln_f(features), parts.wte.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_model(work: Work) -> nn.Module:
    """Its forward pass takes a batch and returns the mean loss."""
    return Gpt(work) if work.model == "gpt" else {"mlp": Mlp, "cnn": Cnn}[work.model]()


def make_optimizer(work: Work, model: nn.Module) -> torch.optim.Optimizer:
    weights = list(model.parameters())
    if work.model != "gpt":
        return torch.optim.AdamW(weights, work.rate, fused=True)
    groups = [
        {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": 0.1},
        {"params": [weight for weight in weights if weight.dim() == 1], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, work.rate, betas=(0.9, 0.95), fused=True)


def read_samples(work: Work, tokens_file: Path) -> tuple[Tensor, Tensor]:
    if work.model == "gpt":
        tokens = torch.from_numpy(np.fromfile(tokens_file, np.uint16).astype(np.int64))
        windows = tokens.unfold(0, WINDOW_TOKENS + 1, WINDOW_TOKENS)
        return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()

    def read(name: str, header: int) -> Tensor:
        data = gzip.decompress((FASHION_MNIST / f"train-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header).copy())

    images = read("images-idx3", 16).view(-1, 784).float()
    return images.div_(255).sub_(0.2860).div_(0.3530), read("labels-idx1", 8).long()
