"""Starts a Trainer's other ranks. Rank 0 is always the user's own process."""

import contextlib
import ctypes
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from dshost.errors import RunError, UsageError
from dshost.trainer.flavour import Flavour
from dshost.trainer.patching import patched

SUSPENDED = 75
_LOOPBACK = "127.0.0.1"
_SET_BY_MPI_LAUNCHERS = {"OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_SIZE"}


def mpi_left_alone(flavour: Flavour) -> contextlib.AbstractContextManager[None]:
    """Lightning starts MPI to ask for its size, and an MPI that cannot start ends the process."""
    if _SET_BY_MPI_LAUNCHERS & os.environ.keys():
        return contextlib.nullcontext()
    return patched(flavour.get("plugins.environments.MPIEnvironment"), detect=lambda: False)


def take_over(trainer: Any, flavour: Flavour) -> None:
    strategy = trainer.strategy
    if strategy.launcher is None:
        return
    # Rank 0 is this process, and nothing can be forked from it once it has used a GPU.
    if strategy._start_method == "spawn" and strategy.root_device.type == "cuda":
        strategy._start_method = "popen"
        strategy._configure_launcher()
    forks = strategy._start_method != "popen"
    strategy._launcher = Forks() if forks else Scripts(strategy.launcher, flavour)


class _Child:
    """Lightning kills all ranks once one has a status other than 0, even as they are saving."""

    def __init__(self, process: Any) -> None:
        self._process = process

    @property
    def returncode(self) -> int | None:
        return 0 if self._process.returncode == SUSPENDED else self._process.returncode

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)


class Scripts:
    """Lightning's launcher, which runs the script again unless srun or torchrun has done so."""

    is_interactive_compatible = False

    def __init__(self, launcher: Any, flavour: Flavour) -> None:
        self._launcher = launcher
        self._flavour = flavour

    def launch(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        module = self._flavour.module("strategies.launchers.subprocess_script")
        observe = module._launch_process_observer
        with patched(module, _launch_process_observer=lambda all: observe(list(map(_Child, all)))):
            return self._launcher.launch(function, *arguments, **keywords)


class Forks:
    """For notebooks, and wherever else the other ranks must not run the script."""

    is_interactive_compatible = True

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Any) -> Any:
        strategy = trainer.strategy
        if torch.cuda.is_initialized() and strategy.num_processes > 1:
            if trainer.state.fn == "fit":
                raise UsageError(
                    "the other ranks cannot be forked once this process has used a GPU, as an "
                    "earlier `fit` does. Save what you need and restart the notebook, or use "
                    "strategy='ddp' in a script"
                )
            print("dshost: this process has used a GPU and cannot fork, so it evaluates alone")
            with patched(strategy, _parallel_devices=strategy.parallel_devices[:1]):
                return self.launch(function, *arguments, trainer=trainer)
        strategy.cluster_environment._main_port = -1
        assert strategy.cluster_environment.main_port  # chosen now, so that all ranks have the same
        threads = torch.get_num_threads()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, threads // strategy.num_processes))
        _end_openmp_threads()

        def run_other(local_rank: int) -> None:
            os.environ["LOCAL_RANK"] = str(local_rank)
            torch.set_num_threads(torch.get_num_threads())  # makes torch's thread pool anew
            strategy.set_world_ranks()
            function(*arguments)

        fork = multiprocessing.get_context("fork").Process
        others = [fork(target=run_other, args=(i,)) for i in range(1, strategy.num_processes)]
        with _ending(others, threads):
            for other in others:
                other.start()
            return function(*arguments)


@contextlib.contextmanager
def _ending(others: list[Any], threads: int) -> Iterator[None]:
    try:
        yield
        for other in others:
            other.join()
        if failed := [other.exitcode for other in others if other.exitcode != 0]:
            raise RunError(f"another rank has ended with the status {failed[0]}")
    finally:
        for other in (each for each in others if each.pid is not None):
            other.join(timeout=2)  # it may still be printing why it failed
            other.kill()
            other.join()
        if dist.is_initialized():
            dist.destroy_process_group()
        torch.set_num_threads(threads)


def _end_openmp_threads() -> None:
    """A forked child would wait for ever for the threads that its parent had."""
    sys.stdout.flush()
    hard = 2
    ctypes.CDLL(None).omp_pause_resource_all(hard)


def keep_on_this_node() -> None:
    """Gloo and NCCL would listen on an outward interface."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")


def join_ranks(strategy: Any, flavour: Flavour) -> None:
    """Starts torch.distributed. On one node it listens on loopback only, except under torchrun."""
    environment = getattr(strategy, "cluster_environment", None)
    kinds = flavour.module("plugins.environments")
    is_own = type(environment) in (kinds.LightningEnvironment, kinds.SLURMEnvironment)
    if environment is not None and strategy.num_nodes == 1:
        keep_on_this_node()
    if is_own and strategy.num_nodes == 1 and not dist.is_initialized():
        strategy.accelerator.setup_device(strategy.root_device)
        strategy.set_world_ranks()
        port, leads = environment.main_port, strategy.global_rank == 0  # type: ignore[union-attr]
        listener = socket.create_server((_LOOPBACK, port)).detach() if leads else None
        store = TCPStore(
            _LOOPBACK,
            port,
            strategy.world_size,
            leads,
            strategy._timeout,
            master_listen_fd=listener,
        )
        dist.init_process_group(
            strategy._get_process_group_backend(),
            store=store,
            rank=strategy.global_rank,
            world_size=strategy.world_size,
            timeout=strategy._timeout,
        )
    strategy.setup_environment()
