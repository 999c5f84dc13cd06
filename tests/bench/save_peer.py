"""Times Lightning's save_checkpoint, and prints one JSON line.

usage: save_peer.py PARAMETERS SAVES

What a save costs depends on the bytes of weights and AdamW state, not on what the model computes.
"""

import json
import logging
import sys
import time
import warnings
from pathlib import Path

import lightning
import torch
from torch import Tensor, nn

TENSORS = 48  # as many as the large matrices of a GPT with 12 layers


class Module(lightning.LightningModule):
    def __init__(self, parameters: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(parameters // TENSORS) for _ in range(TENSORS))

    def training_step(self, batch: Tensor) -> Tensor:
        return torch.stack([weight.dot(weight) for weight in self.weights]).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


def main() -> None:
    parameters, saves = map(int, sys.argv[1:])
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(parameters), [torch.zeros(1)])

    pauses = []
    for number in range(saves):
        path = Path(f"{number}.ckpt")
        start = time.perf_counter()
        trainer.save_checkpoint(path)
        pauses.append(time.perf_counter() - start)
        path.unlink()
    print(json.dumps({"pauses": pauses}))


if __name__ == "__main__":
    main()
