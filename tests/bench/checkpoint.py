"""How long training pauses for a checkpoint, beside Lightning."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from common import dshost, gpt, peak, peer, read_json, spread, verdict


def bench_checkpoint(folder: Path, rounds: int) -> None:
    # Saves are far enough apart for each write to end before the next, as they are in real runs.
    job = [*gpt(folder, layers=12, width=768), "--max-steps", 25]
    saving = ["--ckpt.every", 8, "--ckpt.keep", 1]

    plain_peak = peak(dshost(folder, *job, "--no-plugin=ckpt"))
    pauses: dict[str, list[float]] = defaultdict(list)
    extra = []
    for _ in range(rounds):
        run = dshost(folder, *job, *saving)
        trace = read_json(run / "profile/rank-0.trace.json")["traceEvents"]
        spans = [event["dur"] / 1e6 for event in trace if event["name"] == "checkpoint"]
        pauses["dshost, first save"] += spans[:1]
        pauses["dshost, later saves"] += spans[1:3]
        state = sum(path.stat().st_size for path in run.glob("checkpoints/last/*"))
        extra.append((peak(run) - plain_peak) / state)
        pauses["Lightning"] += peer(folder, "save_peer.py", state // 12, 3)["pauses"]

    print(f"\nThe pause for a checkpoint of {state / 1e9:.2f} GB, one thread")
    print("| Trainer | Seconds | Of Lightning's |\n|---|---|---|")
    share = {name: median(values) / median(pauses["Lightning"]) for name, values in pauses.items()}
    for name, values in pauses.items():
        print(f"| {name} | {spread(values, '.2f')} | {share[name]:.2f} |")
    print(f"Saving raises peak memory by {spread(extra, '.2f')} times the checkpoint's size.")
    for saves in ("first save", "later saves"):
        print(
            f"Target, a fifth of Lightning's, {saves}: {verdict(share[f'dshost, {saves}'] <= 0.2)}"
        )
    print(f"Target, at most one extra copy: {verdict(median(extra) <= 1.005)}")
