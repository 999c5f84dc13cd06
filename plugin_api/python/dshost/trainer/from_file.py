"""`dshost FILE.py:NAME`: makes the model, and a Trainer from dshost's settings."""

import ast
import atexit
import contextlib
import gc
import inspect
import io
import json
import logging
import os
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore, TCPStore

from dshost.errors import UsageError
from dshost.factory import load_factory
from dshost.trainer import launching, plain_module
from dshost.trainer.flavour import Flavour, flavour_of, likely_flavour
from dshost.trainer.origin import Order
from dshost.trainer.predictions import write_predictions
from dshost.trainer.rank import Place, Rank, place_of
from dshost.trainer.settings import settings_as_arguments, trainer_arguments
from dshost.trainer.state import generators

_KEYS = ("model", "datamodule", "loaders", "callbacks", "trainer", "settings", *plain_module.KEYS)
# These tell dshost-export how to compile, and have no bearing on what is trained.
_FOR_EXPORT = ("example", "sequences", "data", "precisions", "device", "cpu", "ignore")
_STAGES = {"fit": "training", "validate": "validating", "test": "testing", "predict": "predicting"}


class FileOrigin:
    is_guest = False
    error: BaseException | None = None

    def prepare(self, rank: Rank, settings: dict[str, Any]) -> Order:
        if ".py" not in settings["model"]:
            raise UsageError("name a Python model as FILE.py:NAME, such as model.py:MyModule")
        place = place_of(rank)
        sys.argv = [settings["model"].rpartition(":")[0]]
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        _join_ranks(rank, place, settings["timeout"])
        generators.seed(settings["seed"])
        factory = load_factory(settings["model"])
        made = _parts_of(factory(**_arguments_for(factory, settings)))

        flavour = flavour_of(made["model"], made.get("datamodule")) or likely_flavour()
        module = plain_module.as_lightning_module(made, flavour)
        trainer = _make_trainer(made, flavour, place, settings)
        trainer.state.fn = flavour.get("trainer.states.TrainerFn")(place.command)
        trainer.state.status = flavour.get("trainer.states.TrainerStatus").RUNNING
        setattr(trainer, _STAGES[place.command], True)
        loaders = {f"{split}_dataloaders": each for split, each in made.get("loaders", {}).items()}
        trainer._data_connector.attach_data(module, datamodule=made.get("datamodule"), **loaders)
        _require_loader(trainer, place.command)
        trainer.predict_loop.return_predictions = True
        trainer.strategy.connect(module)
        trainer.strategy.setup_environment()
        return Order(trainer, flavour)

    def conclude(self, rank: Rank, result: Any) -> None:
        if place_of(rank).command == "predict":
            write_predictions(rank, result, bool(json.loads(rank.settings_json())["invariant"]))

    def leave(self) -> None:
        """Does what Python would at its exit, since the rank's process ends without that."""
        atexit._run_exitfuncs()
        for each in gc.get_objects():
            if issubclass(type(each), io.IOBase):
                with contextlib.suppress(OSError, ValueError):  # it is closed
                    each.flush()


def _join_ranks(rank: Rank, place: Place, timeout: float) -> None:
    """Before the user's file is imported, since much code reads its rank from the environment."""
    if place.world_size == 1:
        return
    if place.world_size % place.local_size != 0:
        raise UsageError("a Python model needs the same number of ranks on every node")
    variables = {"RANK": place.rank, "WORLD_SIZE": place.world_size, "LOCAL_RANK": place.local_rank}
    variables |= {
        "LOCAL_WORLD_SIZE": place.local_size,
        "GROUP_RANK": place.rank // place.local_size,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    host, port, is_single_node = rank.store_address()
    if is_single_node:
        launching.keep_on_this_node()
    patience = timedelta(seconds=timeout)
    dist.init_process_group(
        "gloo" if place.device == "cpu" or rank.setting("cuda.share") == "true" else "nccl",
        store=PrefixStore("python", TCPStore(host, port, timeout=patience)),
        rank=place.rank,
        world_size=place.world_size,
        timeout=patience,
    )


def _arguments_for(factory: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Each --model.KEY VALUE, read as Python reads it unless the parameter is a string."""
    signature = inspect.signature(factory)
    arguments = {}
    for key, text in settings.items():
        if key.startswith("model.") and key != "model.python" and text is not None:
            name = key.removeprefix("model.").replace("-", "_")
            arguments[name] = _read_value(text, signature.parameters.get(name))
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"{factory.__name__}{signature} cannot be called: {error}. "
            "Each --model.KEY VALUE is one of its arguments"
        ) from error
    return arguments


def _read_value(text: str, parameter: inspect.Parameter | None) -> Any:
    if parameter and (parameter.annotation in (str, "str") or isinstance(parameter.default, str)):
        return text
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _parts_of(made: Any) -> dict[str, Any]:
    parts = dict(made) if isinstance(made, Mapping) else {"model": made}
    if not isinstance(parts.get("model"), nn.Module):
        raise UsageError("the factory must return a module, or a dict with 'model'")
    if unknown := parts.keys() - {*_KEYS, *_FOR_EXPORT}:
        raise UsageError(
            f"the factory's dict has the unknown key '{min(unknown)}'; "
            f"its keys can be {', '.join(_KEYS)}"
        )
    if unknown := (parts.get("loaders") or {}).keys() - {"train", "val", "test", "predict"}:
        raise UsageError(
            f"'{min(unknown)}' is not a split; name the loaders train, val, test or predict"
        )
    return {key: value for key, value in parts.items() if value is not None}


def _require_loader(trainer: Any, command: str) -> None:
    source = getattr(trainer, f"{command}_loop")._data_source
    if not source.is_defined():
        split = source.name.removesuffix("_dataloader")
        raise UsageError(
            f"the model has no data for `{command}`. Give it a method {source.name}(), or name a "
            f"function that returns {{'model': model, 'loaders': {{'{split}': loader}}}}"
        )


def _make_trainer(
    made: dict[str, Any], flavour: Flavour, place: Place, settings: dict[str, Any]
) -> Any:
    defaults = settings_as_arguments(made.get("settings", {})) | made.get("trainer", {})
    if own := defaults.keys() & {"accelerator", "devices", "num_nodes", "strategy", "precision"}:
        raise UsageError(
            f"the factory's trainer has '{min(own)}', which only the command line sets"
        )
    arguments = trainer_arguments(settings, defaults)
    device = torch.device(place.device)
    if precision := arguments.pop("precision", None):
        # Given by name, fp16 on the CPU would become bf16.
        mixed = flavour.get("plugins.MixedPrecision")("bf16-mixed", device.type)
        mixed.precision = precision
        arguments["plugins"] = [*arguments.get("plugins", []), mixed]

    strategies, environments = flavour.module("strategies"), flavour.module("plugins.environments")
    if place.world_size == 1:
        strategy = strategies.SingleDeviceStrategy(device)
        arguments["plugins"] = [*arguments.get("plugins", []), environments.LightningEnvironment()]
    else:
        strategy = strategies.DDPStrategy(
            parallel_devices=[device] * place.local_size,
            cluster_environment=environments.TorchElasticEnvironment(),
        )
    callbacks = [*made.get("callbacks", []), *arguments.pop("callbacks", [])]

    def has(kind: str) -> bool:
        return any(isinstance(each, flavour.get(kind)) for each in callbacks)

    # dshost says for itself what it runs on, and has its own checkpoints and progress bar.
    logging.getLogger(f"{flavour.package}.utilities.rank_zero").setLevel(logging.WARNING)
    chosen = {
        "default_root_dir": place.directory,
        "enable_model_summary": False,
        "enable_checkpointing": has("callbacks.Checkpoint"),
        "enable_progress_bar": has("callbacks.ProgressBar"),
    }
    return flavour.get("Trainer")(
        accelerator=device.type,
        devices=place.local_size if device.type == "cpu" else "auto",
        num_nodes=place.world_size // place.local_size,
        strategy=strategy,
        callbacks=callbacks,
        **chosen | arguments,
    )
