"""What a LightningModule and its datamodule find in self.trainer."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from torch import Tensor, nn

from dshost.export.refusal import Refusal, Unavailable, current_line
from dshost.export.source import Settings

CLOCK = "self.global_step and self.current_epoch are there, as tensors."

_PHASES = {"training": "train", "validating": "val", "testing": "test", "predicting": "predict"}
_LENGTHS = {"max_steps", "max_epochs", "estimated_stepping_batches"}
_RANK_COUNTS = {"world_size", "num_devices", "num_nodes", "device_ids"}
_RANKS = {"global_rank", "local_rank"}


def _advice(name: str) -> str:
    if name in _LENGTHS:
        return "Give the run's length with --set max-epochs=N or max-steps=N."
    if name in _RANKS:
        return (
            "All ranks run one graph, and dshost shares the data out itself. Export without "
            "--set devices, and give dshost --devices."
        )
    return f"Remove its use. In a step, {CLOCK}"


class TrainerStandIn:
    """Answers as a Trainer of the export's settings would, and refuses what a run cannot keep."""

    def __init__(self, model: nn.Module, datamodule: Any, settings: Settings) -> None:
        self._settings = settings
        self._devices = int(settings.get("devices", 1))
        self._asked: set[str] = set()
        self._answers: dict[str, Any] = {
            "model": model,
            "lightning_module": model,
            "datamodule": datamodule,
            "world_size": self._devices,
            "num_devices": self._devices,
            "device_ids": list(range(self._devices)),
            "num_nodes": 1,
            "node_rank": 0,
            "is_global_zero": True,
            "accumulate_grad_batches": int(settings.get("accumulate", 1)),
            "gradient_clip_val": settings.get("clip-norm"),
            "limit_train_batches": 1.0,
            "fast_dev_run": False,
            "sanity_checking": False,
            "progress_bar_callback": None,  # self.print asks
            "strategy": Unavailable("self.trainer.strategy", _advice("strategy")),  # isinstance
        }
        if self._devices == 1:  # among several, rank 0's share of the data would pass for all
            self._answers |= dict.fromkeys(_RANKS, 0)
        if "max-steps" in settings or "max-epochs" in settings:
            self._answers["max_steps"] = int(settings.get("max-steps", -1))
        if "max-epochs" in settings:
            self._answers["max_epochs"] = int(settings["max-epochs"])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in self._answers:
            problem = f"self.trainer.{name} does not exist in an exported model"
            raise Refusal(problem, _advice(name), current_line())
        self._asked.add(name)
        return self._answers[name]

    def plan(self, loader: Any) -> None:
        answers = self._answers
        answers["train_dataloader"] = loader
        limits = [answers["max_steps"]] if "max-steps" in self._settings else []
        with suppress(TypeError):  # a stream has no length
            batches = math.ceil(len(loader) / self._devices)
            answers["num_training_batches"] = batches
            if "max_epochs" in answers:
                steps = math.ceil(batches / answers["accumulate_grad_batches"])
                limits.append(answers["max_epochs"] * steps)
        if limits:
            answers["estimated_stepping_batches"] = min(limits)

    @contextmanager
    def stepping(self, split: str, clock: Tensor) -> Iterator[None]:
        answers: dict[str, Any] = {name: split == own for name, own in _PHASES.items()}
        answers["evaluating"] = split in ("val", "test")
        with mock.patch.dict(self._answers, answers, global_step=clock[0], current_epoch=clock[1]):
            yield

    def told_the_ranks(self) -> bool:
        """An epoch's number of steps tells them too."""
        counts_epochs = (
            "estimated_stepping_batches" in self._asked and "max-epochs" in self._settings
        )
        return counts_epochs or bool(self._asked & {*_RANK_COUNTS, "num_training_batches"})

    def told_length(self, interval: str) -> int | None:
        """The run's length in steps or epochs, if the module has asked for it."""
        if not self._asked & _LENGTHS or (interval == "epoch" and "max-steps" in self._settings):
            return None
        name = "max_epochs" if interval == "epoch" else "estimated_stepping_batches"
        return self._answers.get(name)
