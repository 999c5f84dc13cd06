"""What a run costs besides its model: the loop's own time, the time to start, and memory."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

from common import BUILD, ENVIRONMENT, dshost, execute, read_json, spread, verdict
from contest import PEER, Contest
from steps import MLP


def dshost_command(contest: Contest, *options: object) -> list[object]:
    directory = tempfile.mkdtemp(dir=contest.folder)
    place = ["--run-dir", directory, "--limit-val-batches", 0]
    return [BUILD / "bin/dshost", *place, *contest.arguments(), *options]


def seconds_of(command: list[object], folder: Path) -> float:
    start = time.monotonic()
    execute(command, folder)
    return time.monotonic() - start


def peak_mebibytes(command: list[object], folder: Path) -> float:
    """Of the largest process that the command starts."""
    words, quiet = [str(word) for word in command], subprocess.DEVNULL
    with subprocess.Popen(words, cwd=folder, env=ENVIRONMENT, stdout=quiet, stderr=quiet) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(words)} failed")
    return usage.ru_maxrss / 1024


def many_plugins(folder: Path, count: int) -> Path:
    """Copies of a plugin, each under a name of its own."""
    place = folder / "plugins"
    place.mkdir()
    original = (BUILD / "lib/dshost/ckpt.so").read_bytes()
    for number in range(count):
        copy = original.replace(b'"name": "ckpt"', b'"name": "c%03d"' % number)
        (place / f"c{number:03}.so").write_bytes(copy)
    return place


def bench_runtime(folder: Path, rounds: int) -> None:
    """A model of one weight, less what its backward pass and update cost in any trainer."""
    steps = 100_000
    callbacks = ["ckpt", "early-stop", "tensorboard"]  # beside progress and logger
    job = [BUILD / "tests/lib/empty.so", *(f"--plugin={name}" for name in callbacks)]
    job += ["--early-stop.monitor", "train/loss", "--early-stop.patience", steps]
    whole, bare = [], []
    for _ in range(rounds):
        run = dshost(folder, *job, "--max-steps", steps, "--model.bare-steps", steps)
        whole.append(1e6 / read_json(run / "summary.json")["samples_per_second"])
        log = (run / "logs/rank-0.log").read_text()
        bare.append(float(re.findall(r"update alone: (\S+) us", log)[0]))
    print(f"\nAn empty model with five callbacks: {spread(whole, '.1f')} microseconds a step")
    print(f"Of that, LibTorch's backward pass and the update: {spread(bare, '.1f')}")
    own = median(whole) - median(bare)
    print(f"Target, the runtime's own cost under 20: {own:.1f}, {verdict(own < 20)}")


def bench_start(folder: Path, rounds: int) -> None:
    contest = Contest(replace(MLP, stretch=1, stretches=2), folder)
    seconds = defaultdict(list)
    for _ in range(rounds):
        seconds["dshost"].append(seconds_of(dshost_command(contest, "--max-steps", 1), folder))
        start = time.monotonic()
        answer = execute([sys.executable, PEER, contest.order("Lightning")], folder)
        seconds["Lightning"].append(json.loads(answer)["first_step"] - start)
    print("\nSeconds from a process's start to the mlp's first step (for dshost, to its exit)")
    for name, values in seconds.items():
        print(f"{name}: {spread(values, '.2f')}")
    share = median(seconds["dshost"]) / median(seconds["Lightning"])
    print(f"Target, a fifth of Lightning's: {share:.2f}, {verdict(share <= 0.2)}")

    listing = [BUILD / "bin/dshost", "plugins", "--plugin-dir", many_plugins(folder, 100)]
    listed = len(json.loads(execute([*listing, "--json"], folder)))
    times = [1e3 * seconds_of(listing, folder) for _ in range(10 * rounds)]
    print(f"`dshost plugins` lists {listed} in {spread(times, '.1f')} ms")
    print(f"Target, under 20 ms with 100: {verdict(listed >= 100 and median(times) < 20)}")


def bench_memory(folder: Path, rounds: int) -> None:
    contest = Contest(MLP, folder)
    peaks = defaultdict(list)
    for _ in range(rounds):
        commands = {
            "dshost": dshost_command(contest),
            "ten times as long": dshost_command(contest, "--max-steps", 10 * MLP.steps),
            "Lightning": [sys.executable, PEER, contest.order("Lightning")],
        }
        for name, command in commands.items():
            peaks[name].append(peak_mebibytes(command, folder))
    print(f"\nPeak resident MiB of the mlp, {MLP.steps} steps")
    for name, values in peaks.items():
        print(f"{name}: {spread(values, '.0f')}")
    share = median(peaks["dshost"]) / median(peaks["Lightning"])
    growth = median(peaks["ten times as long"]) / median(peaks["dshost"]) - 1
    print(f"Target, half of Lightning's: {share:.2f}, {verdict(share <= 0.5)}")
    print(f"Target, flat to 2% over ten times the steps: {growth:+.1%}, {verdict(growth <= 0.02)}")
