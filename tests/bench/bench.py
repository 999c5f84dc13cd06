"""Measures dshost beside its peers, in turns, on this machine. Run nothing else meanwhile."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from checkpoint import bench_checkpoint
from common import BUILD, execute
from exported import bench_exported
from footprint import bench_memory, bench_runtime, bench_start
from invariant import bench_invariant
from listing import bench_listing
from llama import bench_llama
from packed import bench_packed
from python_models import bench_python, bench_python_memory
from sharded import bench_sharded
from steps import GROUPS, bench_steps


def bench_sampler(folder: Path, rounds: int) -> None:
    print("\nThe sampler")
    for _ in range(rounds):
        print(execute([BUILD / "tests/bin/sampler_bench"], folder), end="")


BENCHMARKS: dict[str, Callable[[Path, int], None]] = {
    **{name: partial(bench_steps, works) for name, works in GROUPS.items()},
    "exported": bench_exported,
    "python": bench_python,
    "python-memory": bench_python_memory,
    "llama": bench_llama,
    "runtime": bench_runtime,
    "start": bench_start,
    "memory": bench_memory,
    "checkpoint": bench_checkpoint,
    "sharded": bench_sharded,
    "invariant": bench_invariant,
    "packed": bench_packed,
    "sampler": bench_sampler,
    "runs": bench_listing,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--only", action="append", choices=BENCHMARKS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    info = dict(
        line.split(":", 1) for line in Path("/proc/cpuinfo").read_text().splitlines() if line
    )
    processor = [info.get(key, "").strip() for key in ("model name\t", "cpu family\t", "model\t\t")]
    print("{}, family {} model {}".format(*processor), f"with {os.cpu_count()} processors")
    print(f"Medians, with the range, over {arguments.rounds} rounds")
    for name in arguments.only or BENCHMARKS:
        # On the build's disk, since /tmp is often memory.
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            BENCHMARKS[name](Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
