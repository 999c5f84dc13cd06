"""Trains the benchmark's perceptron in PyTorch, and prints one JSON line.

usage: mlp_peer.py lightning|lightning-bare|loop WEIGHTS STEPS

All use fused AdamW, normalised data in memory and no progress bar. `lightning` does what dshost
does: it logs its loss and saves each epoch, and it takes batches from a DataLoader. The other two
do none of that, and cut each batch with one index operation. Each starts from WEIGHTS and takes the
samples in order, as dshost is told to, so that the losses can be compared.
"""

import gzip
import json
import logging
import sys
import time
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH_SIZE = 64
RATE = 0.001
WARM_UP_STEPS = 10  # as in dshost's samples_per_second

Batch = tuple[Tensor, Tensor]


class Batches:
    def __init__(self) -> None:
        def read(name: str, header: int) -> Tensor:
            data = gzip.decompress((DATA / f"train-{name}-ubyte.gz").read_bytes())
            return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header).copy())

        self.images = (read("images-idx3", 16).view(-1, 784) / 255 - 0.2860) / 0.3530
        self.labels = read("labels-idx1", 8).long()
        self.keys = torch.arange(len(self.labels)).split(BATCH_SIZE)

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Batch]:
        for keys in self.keys:
            yield self.images.index_select(0, keys), self.labels.index_select(0, keys)


class Meter:
    """The rate after warming up, and the mean loss of the whole run."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, int, float]] = []

    def count(self, loss: Tensor, samples: int) -> None:
        self.steps.append((time.perf_counter(), samples, loss.item()))

    def result(self) -> dict[str, float]:
        times, samples, losses = np.array(self.steps).T
        seconds = times[-1] - times[WARM_UP_STEPS - 1]
        return {
            "samples_per_second": samples[WARM_UP_STEPS:].sum() / seconds,
            "loss": np.average(losses, weights=samples),
        }


def train_by_hand(network: nn.Module, batches: Batches, steps: int, meter: Meter) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), RATE, fused=True)
    while True:
        for images, labels in batches:
            optimizer.zero_grad()
            loss = functional.cross_entropy(network(images), labels)
            loss.backward()
            optimizer.step()
            meter.count(loss, len(labels))
            if len(meter.steps) == steps:
                return


def train_with_lightning(
    network: nn.Module, batches: Batches, steps: int, meter: Meter, bare: bool
) -> None:
    import lightning  # here, so that the hand loop does not carry it

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def training_step(self, batch: Batch) -> Tensor:
            loss = functional.cross_entropy(self.network(batch[0]), batch[1])
            meter.count(loss, len(batch[1]))
            if not bare:
                self.log("train/loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), RATE, fused=True)

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        logger=not bare,
        enable_checkpointing=not bare,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(TensorDataset(batches.images, batches.labels), BATCH_SIZE)
    trainer.fit(Module(), batches if bare else loader)


def main() -> None:
    peer, weights, steps = sys.argv[1:]
    torch.set_num_threads(1)
    layers: OrderedDict[str, nn.Module] = OrderedDict(fc1=nn.Linear(784, 256), relu1=nn.ReLU())
    layers.update(fc2=nn.Linear(256, 128), relu2=nn.ReLU(), fc3=nn.Linear(128, 10))
    network = nn.Sequential(layers)
    network.load_state_dict(load_file(weights))

    meter = Meter()
    if peer == "loop":
        train_by_hand(network, Batches(), int(steps), meter)
    else:
        train_with_lightning(network, Batches(), int(steps), meter, peer == "lightning-bare")
    print(json.dumps(meter.result()))


if __name__ == "__main__":
    main()
