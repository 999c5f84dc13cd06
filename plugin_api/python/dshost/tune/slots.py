"""Shares this machine's processors and GPUs among the trials that run at once."""

import math
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from dshost.tune.errors import UsageError
from dshost.tune.gpus import visible_gpus, with_free_memory

SECONDS_BETWEEN_QUERIES = 1.0


@dataclass(frozen=True)
class Slot:
    """What one trial may use. Empty means whatever its parent may."""

    cpus: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()
    threads: int = 0  # for each rank


@dataclass(frozen=True)
class Needs:
    parallel: int
    cpus: int | None  # by default, an equal share
    gpus: int
    gpu_free: float
    ranks: int

    def cpus_of(self, count: int) -> int:
        return self.cpus or max(1, count // self.parallel)

    def threads_on(self, cpus: int) -> int:
        return max(1, cpus // self.ranks)


def usable_cpus() -> list[int]:
    """A core's hardware threads are neighbours, so that two trials do not share a core."""

    def place(cpu: int) -> tuple[int, int]:
        file = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        siblings = file.read_text() if file.exists() else str(cpu)
        return int(siblings.replace("-", ",").split(",")[0]), cpu

    return sorted(os.sched_getaffinity(0), key=place)


def check_needs(needs: Needs) -> None:
    if needs.cpus and needs.cpus > (count := len(usable_cpus())):
        raise UsageError(f"--cpus-per-trial is {needs.cpus}, but there are only {count} processors")
    if needs.gpus and needs.gpus * needs.parallel > (count := len(visible_gpus())):
        raise UsageError(
            f"{needs.parallel} trials at once with {needs.gpus} GPUs each need "
            f"{needs.gpus * needs.parallel}, but {count} are visible; lower --parallel or "
            "--gpus-per-trial, or widen CUDA_VISIBLE_DEVICES"
        )


class Slots:
    def __init__(self, needs: Needs) -> None:
        cpus = usable_cpus()
        each = needs.cpus_of(len(cpus))
        self._needs = needs
        # With too few processors to go round, trials share them.
        self._idle = [
            Slot(
                cpus=tuple(cpus[(index * each + offset) % len(cpus)] for offset in range(each)),
                threads=needs.threads_on(each),
            )
            for index in range(needs.parallel)
        ]
        self._idle_gpus = visible_gpus() if needs.gpus else []
        self._found_busy_at = -math.inf

    @property
    def has_room(self) -> bool:
        return bool(self._idle)

    def take(self) -> Slot | None:
        """None while too few of the idle GPUs have their memory free."""
        if time.monotonic() - self._found_busy_at < SECONDS_BETWEEN_QUERIES:
            return None
        gpus = with_free_memory(self._idle_gpus, self._needs.gpu_free)[: self._needs.gpus]
        if len(gpus) < self._needs.gpus:
            self._found_busy_at = time.monotonic()
            return None
        self._idle_gpus = [gpu for gpu in self._idle_gpus if gpu not in gpus]
        return replace(self._idle.pop(0), gpus=tuple(gpus))

    def give_back(self, slot: Slot) -> None:
        self._idle.append(replace(slot, gpus=()))
        self._idle_gpus += slot.gpus
