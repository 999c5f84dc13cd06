"""The export from end to end."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer

from dshost.export import graphs
from dshost.export.batch import BATCH, Layout
from dshost.export.datasets import loader_settings, sample_axes, write_data
from dshost.export.eager import run_eagerly
from dshost.export.lightning_hooks import is_lightning_module
from dshost.export.lightning_module import lightning_source
from dshost.export.optimizers import plan_optimization
from dshost.export.package import Package
from dshost.export.plain_module import Function, plain_steps
from dshost.export.processor import Processor
from dshost.export.program import PRECISIONS, Program
from dshost.export.refusal import Refusal, log
from dshost.export.source import SPLITS, Scheduler, Settings, Source
from dshost.export.weights import weights_of

_EXAMPLES = 4  # batches looked at, to see which sizes change
# A graph keeps the attention that it was traced with, and LibTorch's call to cuDNN's is not exact.
_EXACT_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SETTINGS = {
    "max-epochs": int,
    "max-steps": int,
    "accumulate": int,
    "devices": int,
    "clip-norm": float,
}


def _check_request(
    output: Path, precisions: Sequence[str], device: str, splits: Iterable[str]
) -> None:
    if output.suffix != ".pt2" or output.is_dir():
        raise Refusal(
            f"dshost would not take {output} for a model", "Give the file the suffix .pt2."
        )
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise Refusal(f"cannot write to the folder {output.parent}", "Make it, or name another.")
    if not precisions or not set(precisions) <= PRECISIONS.keys():
        raise Refusal(f"unknown precision in {precisions}", "Choose from fp32, bf16 and fp16.")
    if device != "cpu" and not (device == "cuda" and torch.cuda.is_available()):
        fix = "Use cpu, or for cuda, export on a GPU of the kind that will train the model."
        raise Refusal(f"there is no device '{device}' here", fix)
    if odd := set(splits) - set(SPLITS):
        raise Refusal(f"unknown split '{odd.pop()}'", f"Loaders are named {', '.join(SPLITS)}.")


def _checked(settings: Settings) -> Settings:
    """A wrong default would show only in dshost, after all the compiling."""
    settings = {name.replace("_", "-"): value for name, value in settings.items()}
    for name, value in settings.items():
        if name not in _SETTINGS:
            fix = f"It can set {', '.join(_SETTINGS)}; give any other to dshost."
            raise Refusal(f"an export cannot set '{name}'", fix)
        if type(value) not in (int, _SETTINGS[name]) or not 0 < value < math.inf:
            problem = f"{name} is {value!r}"
            raise Refusal(problem, f"Give a positive {_SETTINGS[name].__name__}.")
    return settings


def _warn_of_evaluation_mode(model: nn.Module) -> None:
    if evaluating := [name for name, module in model.named_modules() if not module.training]:
        log.warning(
            "'%s' is in evaluation mode and stays so during training; if it should not, call its "
            "train() before the export",
            evaluating[0] or type(model).__name__,
        )


def _layouts(
    source: Source, example: Any, sequences: Sequence[str] | None, device: str
) -> dict[str, Layout]:
    """For each step. One without a loader takes the batches of the split before it."""
    layouts: dict[str, Layout] = {}
    latest = None
    for split in SPLITS:
        loader = source.loaders.get(split, [])
        if isinstance(loader, Iterator):
            raise Refusal(
                f"the {split} loader can be read only once", "Give a DataLoader or a list."
            )
        batches = [example] if split == "train" and example is not None else []
        if batches := batches + list(islice(loader, _EXAMPLES)):
            latest = Layout.of(batches, sequences, device, sample_axes(loader))
        if latest is None:
            fix = "Give example=BATCH, loaders={'train': ...}, a datamodule or a train_dataloader."
            raise Refusal("there is no training batch to trace the model with", fix)
        if split in source.steps:
            layouts[split] = latest
        elif split == "val" and batches:
            log.warning("the model has no validation step, so its validation data goes unused")
    if odd := set(sequences or ()) - {name for x in layouts.values() for name in x.lengths}:
        names = ", ".join(layouts["train"].example)
        raise Refusal(f"the batch has no sequence '{odd.pop()}'", f"Its tensors are: {names}.")
    return layouts


def _sharing(source: Source, layouts: dict[str, Layout]) -> dict[str, list[str]]:
    """The splits to compile for, each with all that its graph serves."""

    def signature(split: str) -> Any:
        layout = layouts[split]
        inputs = [(name, x.dtype, layout.shape(name)) for name, x in layout.example.items()]
        return source.steps[split], inputs, layout.varying, layout.lengths and layout.sizes

    served = {split: [split] for split in layouts}
    if {"val", "test"} <= served.keys() and signature("val") == signature("test"):
        served["val"] += served.pop("test")
    return served


def _check_monitor(source: Source, programs: list[Program]) -> None:
    watched = source.scheduler.monitor if source.scheduler else None
    for program in (x for x in programs if watched and x.split == "val"):
        names = ["loss", *program.metrics]
        if watched not in [f"val/{name}" for name in names]:
            problem = f"the scheduler watches {watched}, which the step does not give"
            raise program.refusal(problem, f"Monitor one of: {', '.join(names)}.")


def _for_any_ranks(defaults: Settings) -> Settings:
    """A batch size or a rate that was worked out from the number of ranks is right only for steps
    of as many samples as those ranks would take."""
    samples = defaults["batch-size"] * defaults.get("devices", 1) * defaults.get("accumulate", 1)
    log.info("the model asks for the number of ranks; a step will have %d samples on any", samples)
    others = {name: value for name, value in defaults.items() if name != "accumulate"}
    return others | {"global-batch-size": samples}


def export(
    model: nn.Module,
    output: str | os.PathLike[str],
    *,
    loss: Function | None = None,
    predict: Function | None = None,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    interval: str = "step",
    monitor: str | None = None,
    datamodule: Any = None,
    loaders: Mapping[str, Iterable[Any]] | None = None,
    example: Any = None,
    weight: Callable[[Any], Any] | None = None,
    sequences: Sequence[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    precisions: Sequence[str] = ("fp32",),
    device: str = "cpu",
    cpu: str | None = None,
    settings: Settings | None = None,
    ignore: Collection[str] = (),
) -> Path:
    """Writes `output`, a .pt2 file, or raises a Refusal. See docs/reference/exported-models.md."""
    path, loaders, settings = Path(output), dict(loaders or {}), _checked(settings or {})
    _check_request(path, precisions, device, loaders)
    processor = Processor.choose(cpu)
    if is_lightning_module(model):
        if any(x is not None for x in (loss, predict, optimizer, scheduler, monitor)):
            problem = "a LightningModule brings its own loss, predict, optimizer and scheduler"
            raise Refusal(problem, "Leave those arguments out.")
        source = lightning_source(model, datamodule, loaders, settings, ignore)
    else:
        if datamodule is not None or (scheduler is not None and optimizer is None):
            problem = "a datamodule needs a LightningModule, and a scheduler its optimizer"
            raise Refusal(problem, "Give loaders={...} and optimizer=....")
        watched = monitor and f"val/{monitor.removeprefix('val/')}"
        schedule = None if scheduler is None else Scheduler(scheduler, interval, watched)
        source = Source(model, plain_steps(model, loss, predict), loaders, optimizer, schedule)
    if data is not None and "train" not in source.loaders:
        raise Refusal("there is no training loader to write out", "Give loaders={'train': ...}.")

    _warn_of_evaluation_mode(model)
    weights = weights_of(model.to(device))
    optimization = plan_optimization(source, weights, settings)
    layouts = _layouts(source, example, sequences, device)
    defaults = loader_settings(
        source.loaders.get("train"), layouts["train"].samples, data is not None
    )
    served = _sharing(source, layouts)
    programs = [
        Program(
            model, weights, source.steps[split], layouts[split], split, precision, device, weight
        )
        for precision in dict.fromkeys(precisions)
        for split in served
    ]
    with sdpa_kernel(_EXACT_ATTENTION):
        traces = [graphs.rehearse(program) for program in programs]
        _check_monitor(source, programs)
        if data is not None:
            write_data(source.loaders, Path(data), ignore)
        compiled = []
        for program, traced in zip(programs, traces, strict=True):
            log.info("compiling and checking the %s step in %s", program.split, program.precision)
            compiled += graphs.build(program, traced, served[program.split], processor)

    sizes = layouts["train"].sizes
    defaults |= {"precision": precisions[0]} | (
        {} if "val" in layouts else {"limit-val-batches": 0}
    )
    defaults |= optimization.settings | settings
    Package(
        title=type(model).__name__,
        weights=weights,
        graphs=compiled,
        optimization=optimization,
        defaults=_for_any_ranks(defaults) if source.depends_on_ranks() else defaults,
        weight_per_sample=float(run_eagerly(programs[0], sizes).outputs[0][1]) / sizes[BATCH],
        device=device,
        processor=processor,
    ).write(path)
    log.info("wrote %s", path)
    return path
