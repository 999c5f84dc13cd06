"""How long `dshost runs` takes for 1,000 runs, and `status` and `compare` for a long history."""

import json
import shutil
from pathlib import Path
from statistics import median

from common import BUILD, dshost, execute, spread, verdict
from footprint import seconds_of

RUNS = 1000
LONG = 1_000_000


def write_history(path: Path, like: dict[str, float], steps: int) -> None:
    with path.open("w") as history:
        for step in range(1, steps + 1):
            print(json.dumps(like | {"step": step, "train/loss": 1 / step}), file=history)
            if step % 1000 == 0:
                print(json.dumps({"step": step, "epoch": 0, "val/loss": 1 / step}), file=history)


def bench_listing(folder: Path, rounds: int) -> None:
    """The runs are copies of a real one. Those without a summary cost the most to read."""
    original = dshost(folder, BUILD / "tests/lib/toy.so", "--max-steps", 20, "--log-every", 1)
    first_row = json.loads((original / "metrics.jsonl").read_text().partition("\n")[0])
    write_history(original / "metrics.jsonl", first_row, 10_000)
    program = BUILD / "bin/dshost"
    print(f"\nSeconds for `dshost runs --sort train/loss` on {RUNS} runs of 10,000 rows each")
    slowest = 0.0
    for state, left_out in ("finished", []), ("dead", ["summary.json"]):
        ignore = shutil.ignore_patterns(*left_out)
        for number in range(RUNS):
            target = folder / state / str(number)
            shutil.copytree(original, target, True, ignore, lambda a, b: Path(b).hardlink_to(a))
        listed = json.loads(execute([program, "runs", state, "--json"], folder))
        assert [run["state"] for run in listed] == [state] * RUNS
        listing = [program, "runs", state, "--sort", "train/loss"]
        times = [seconds_of(listing, folder) for _ in range(rounds)]
        print(f"all {state}: {spread(times, '.2f')}")
        slowest = max(slowest, median(times))
    print(f"Target, under a second: {verdict(slowest < 1)}")

    write_history(original / "metrics.jsonl", first_row, LONG)
    print(f"Seconds for {LONG:,} rows ({(original / 'metrics.jsonl').stat().st_size / 1e6:.0f} MB)")
    for words in ["status", original], ["compare", original, original]:
        times = [seconds_of([program, *words], folder) for _ in range(rounds)]
        print(f"{words[0]}: {spread(times, '.2f')}")
