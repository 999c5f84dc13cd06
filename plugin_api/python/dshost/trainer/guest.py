"""Runs one call of a Trainer, with dshost's host and core as guests in the user's process."""

import ctypes
import functools
import json
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dshost import runtime
from dshost.errors import RunError, UsageError
from dshost.trainer import launching, run_folder, script, tf32
from dshost.trainer.origin import Order
from dshost.trainer.rank import Rank
from dshost.trainer.settings import loss_scaling_of, precision_of, refuse_trainer_settings
from dshost.trainer.state import generators

_USAGE = 2


@dataclass
class GuestOrigin:
    order: Order
    names_invariant: bool
    error: BaseException | None = None
    result: Any = None
    is_guest: bool = True
    # The core seeds the generators as it starts, and the `cuda` plugin has defaults of its own.
    _generators: dict[str, Any] = field(default_factory=generators.capture)
    _tf32: tf32.Flags = field(default_factory=tf32.capture)

    def prepare(self, rank: Rank, settings: dict[str, Any]) -> Order:
        self.restore_process()
        refuse_trainer_settings(settings, self.order.trainer)
        if settings["invariant"] and not self.names_invariant:
            raise UsageError(
                "give --invariant to a dshost.Trainer in its `options`, and not in a config file"
            )
        return self.order

    def restore_process(self) -> None:
        generators.restore(self._generators)
        tf32.restore(self._tf32)

    def conclude(self, rank: Rank, result: Any) -> None:
        self.result = result

    def leave(self) -> None:
        """The process is the user's, and goes on."""


# The call that is under way, which the model plugin takes up.
present: GuestOrigin | None = None


def run(trainer: Any, model: Any, checkpoint: Any, loading: dict[str, Any]) -> Any:
    global present
    if present is not None:
        raise UsageError("a dshost.Trainer cannot be run from within a hook of another")
    strategy = trainer.strategy
    strategy.connect(model)
    launching.join_ranks(strategy, trainer.flavour)
    fits = trainer.state.fn == "fit"
    added_options = shlex.split(os.environ.get("DSHOST_OPTIONS", ""))
    options = [*trainer.options, *added_options]
    folder = run_folder.choose(trainer, options)
    about = {
        "is scratch": folder.is_scratch,
        "script": script.describe(trainer, added_options, names_its_directory=folder.resumes),
    }

    words = [trainer.state.fn.value, "python", *_describe(trainer, folder)]
    # The process's number of threads may follow the ranks, and it decides the last bits.
    names_invariant = any(str(word).partition("=")[0] == "--invariant" for word in options)
    words += [] if names_invariant else ["--threads", str(torch.get_num_threads())]
    words += options
    words += ["--run-dir", str(folder.path)]
    if checkpoint is not None or model in run_folder.finished_fits:
        words += ["--init-from", "none"]
    if checkpoint is not None and Path(checkpoint).is_dir():
        words += ["--resume", str(checkpoint)]
        checkpoint = None
    elif not fits:
        words += ["--resume", "never"]
    elif not folder.resumes:
        # A job that is requeued resumes all the same, and the user's own --resume comes later.
        words[2:2] = ["--resume", "never"]

    order = Order(trainer, trainer.flavour, checkpoint, loading, trainer.parallelism.unit_classes)
    origin = present = GuestOrigin(order, names_invariant)
    try:
        with _process_kept(strategy.root_device):
            status, failure = _call(_placed(words, strategy) | about)
    finally:
        present = None
    if folder.is_scratch and (status != launching.SUSPENDED or not fits):
        _remove(folder.path, strategy, has_failed=bool(failure))
    if isinstance(origin.error, UsageError):
        origin.error.args = (_with_advice_on_flags(str(origin.error)),)
    if origin.error is not None:
        raise origin.error
    if failure:
        failure = _with_advice_on_flags(failure)
        raise (UsageError if status == _USAGE else RunError)(failure)
    if status == launching.SUSPENDED:
        if fits and strategy.is_global_zero:
            advice = f"the script resumes if it runs again with run_dir={str(folder.path)!r}"
            print(f"dshost: stopped at step {trainer.global_step}; {advice}", flush=True)
        raise SystemExit(status)
    if fits:
        run_folder.finished_fits.setdefault(model, []).append(folder.path)
    return origin.result


def _with_advice_on_flags(message: str) -> str:
    advice = "\nIn a script, flags go to the Trainer as options=['--FLAG', 'VALUE']."
    return message + advice if " --" in message else message


def _describe(trainer: Any, folder: run_folder.RunFolder) -> list[str]:
    device = trainer.strategy.root_device
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"dshost has no accelerator='{device.type}'; it has cpu and cuda")
    words = ["--accelerator", device.type]
    words += ["--precision", precision_of(trainer)]
    words += loss_scaling_of(trainer)
    if trainer.log_every_n_steps:
        words += ["--log-every", str(trainer.log_every_n_steps)]
    if timeout := getattr(trainer.strategy, "_timeout", None):
        words += ["--timeout", str(timeout.total_seconds())]
    if device.type == "cuda":
        exact = (
            trainer._arguments.get("deterministic") is not False
            and not torch.backends.cudnn.benchmark
        )
        words += ["--cuda.index", str(device.index), "--cuda.deterministic", str(exact)]
    if not trainer.shows_progress:
        words += ["--no-plugin", "progress"]
    # The ranks of a prediction have different numbers of batches, so none may need the others.
    if trainer.state.fn != "predict":
        words += trainer.parallelism.options
    if folder.is_scratch and folder.leaves_checkpoints_to_lightning:
        words += ["--no-plugin", "ckpt"]
    elif folder.leaves_checkpoints_to_lightning:
        words += ["--ckpt.every-epochs", "0", "--ckpt.top-k", "0"]
    return words


def _placed(words: list[str], strategy: Any) -> dict[str, Any]:
    world_size = getattr(strategy, "world_size", 1)
    local_size = getattr(strategy, "num_processes", 1)
    is_local = world_size == local_size
    return {
        "arguments": words,
        "prefix": str(runtime.prefix()),
        "torch": str(Path(torch.__file__).parent),
        "rank": strategy.global_rank,
        "world size": world_size,
        "local rank": getattr(strategy, "local_rank", 0),
        "local size": local_size,
        "address of rank 0": "127.0.0.1" if is_local else strategy.cluster_environment.main_address,
        "restarts": int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")),
    }


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(runtime.prefix() / "lib" / "libdshost-guest.so"))


def _call(order: dict[str, Any]) -> tuple[int, str]:
    failure = ctypes.create_string_buffer(8192)
    size = ctypes.c_size_t(len(failure))
    status = _library().dshost_guest_run(json.dumps(order).encode(), failure, size)
    return status, failure.value.decode(errors="replace")


@contextmanager
def _process_kept(device: torch.device) -> Iterator[None]:
    """The run may use another number of threads, and has a CUDA stream and kernels of its own."""
    threads = torch.get_num_threads()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    if stream is not None:
        torch.cuda.synchronize(device)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        # torch.compile would still look for the run's kernels, and silently lose their gradients.
        for operator in torch._ops.get_cached_ops():
            operator._dispatch_cache.clear()
        if stream is not None:
            torch.cuda.synchronize(device)
            torch.cuda.set_stream(stream)


def _remove(folder: Path, strategy: Any, has_failed: bool) -> None:
    if not has_failed:
        strategy.barrier()
    if strategy.is_global_zero:
        shutil.rmtree(folder, ignore_errors=True)
