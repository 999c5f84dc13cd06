"""The tests' models in PyTorch, and a plain training loop to hold dshost against."""

import gzip
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from harness import fit

torch.set_num_threads(1)

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(stem):
    def read(name, header):
        data = gzip.decompress((FASHION_MNIST / f"{stem}-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header).copy())

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    # Rounded as the plugin rounds, so that both train on the very same numbers.
    mean, deviation = torch.tensor([0.2860, 0.3530]) * 255
    return (images - mean) * (1 / deviation), read("labels-idx1", 8).long()


def fashion_network(arch):
    if arch == "mlp":
        layers = OrderedDict(flat=nn.Flatten(), fc1=nn.Linear(784, 256), relu1=nn.ReLU())
        layers |= {"fc2": nn.Linear(256, 128), "relu2": nn.ReLU(), "fc3": nn.Linear(128, 10)}
        return nn.Sequential(layers)
    layers = OrderedDict()
    for i, (inputs, outputs) in enumerate([(1, 32), (32, 64)], 1):
        layers[f"conv{i}"] = nn.Conv2d(inputs, outputs, 3, padding=1)
        layers |= {f"pool{i}": nn.MaxPool2d(2), f"relu{i}": nn.ReLU()}
    layers |= {"flat": nn.Flatten(), "fc1": nn.Linear(64 * 7 * 7, 128)}
    layers |= {"relu": nn.ReLU(), "fc2": nn.Linear(128, 10)}
    return nn.Sequential(layers)


def toy_data(keys, train=True):
    ids = keys[:, None] + (0 if train else 100_000)
    columns = torch.arange(8) + 3
    x = (ids + 11) * columns * (ids + columns) % 1009 % 17 / 8 - 1
    return x, x[:, :4].argmax(1)


class Toy(nn.Module):
    """tests/plugins/toy/toy.cpp"""

    def __init__(self, norm=False, extras=False):
        super().__init__()
        self.input = nn.Linear(8, 16)
        self.norm = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.hidden = nn.Linear(16, 16)
        self.output = nn.Linear(16, 4)
        self.extras = extras
        if extras:
            self.tied = self.input
            self.unused = nn.Linear(2, 2)
            self.frozen = nn.Parameter(torch.zeros(16), requires_grad=False)
            self.rare = nn.Parameter(torch.zeros(16))

    def forward(self, x, keys):
        h = self.hidden(self.norm(self.input(x)).tanh()).tanh()
        if self.extras:
            h = h * self.frozen + self.tied(x.flip(1))
            chosen = keys % 29 == 0
            if chosen.any():
                h = h + chosen[:, None] * self.rare
        return self.output(h)

    def loss(self, keys, train=True):
        x, y = toy_data(keys, train)
        return functional.cross_entropy(self(x, keys), y)


def weights(run):
    return load_file(run.directory / "model.safetensors")


def initialised(module, directory, *arguments):
    """The module with the weights that dshost starts from, loaded strictly."""
    run = fit(directory / "initial", *arguments, "--max-steps", 0, "--limit-val-batches", 0)
    module.load_state_dict(weights(run))
    return module


def in_order(samples, size, steps):
    """The batches of --data.shuffle=false."""
    epoch = torch.arange(samples).split(size)
    return [epoch[step % len(epoch)] for step in range(steps)]


def train(loss_of, optimizer, batches, clip=None):
    """Returns each step's loss and gradient norm."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    losses, norms = [], []
    for keys in batches:
        optimizer.zero_grad()
        loss = loss_of(keys)
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(parameters, clip or float("inf")).item())
        optimizer.step()
        losses.append(loss.item())
    return losses, norms


def assert_same_weights(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)
