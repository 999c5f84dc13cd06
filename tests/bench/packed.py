"""A packed cnn through libdshost-infer, beside a program that uses LibTorch by hand."""

import time
from pathlib import Path
from statistics import median

from common import BUILD, dshost, execute, spread, verdict

PROGRAMS = BUILD / "tests/bin"
OPENINGS_IN_A_ROUND = 8


def milliseconds_of(program: str, folder: Path) -> float:
    start = time.perf_counter()
    execute([PROGRAMS / program, "packed"], folder)
    return (time.perf_counter() - start) * 1000


def bench_packed(folder: Path, rounds: int) -> None:
    run = dshost(folder, "fashion_mnist", "--model.arch", "cnn", "--max-steps", 10)
    execute([BUILD / "bin/dshost", "pack", run, "-o", "packed"], folder)

    print("\nOne call of the packed cnn on one image and one thread, in microseconds")
    calls = [execute([PROGRAMS / "call_bench", "packed"], folder).split() for _ in range(rounds)]
    bare, packed = ([float(pair[side]) for pair in calls] for side in (0, 1))
    ratio = median(packed) / median(bare)
    print(f"  the bare forward pass {spread(bare, '.1f')}, the library {spread(packed, '.1f')}")
    print(f"  ratio {ratio:.3f}; at most 1.1: {verdict(ratio <= 1.1)}")

    print("From the start of a process until it has the model, in milliseconds")
    times: dict[str, list[float]] = {"open_bare": [], "open_packed": []}
    for _ in range(rounds * OPENINGS_IN_A_ROUND):
        for program, measured in times.items():
            measured.append(milliseconds_of(program, folder))
    bare, packed = times.values()
    ratio = median(packed) / median(bare)
    print(f"  LibTorch and the weights {spread(bare, '.0f')}, the library {spread(packed, '.0f')}")
    print(f"  ratio {ratio:.3f}; at most 1: {verdict(ratio <= 1)}")
