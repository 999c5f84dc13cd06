"""Memory and speed of stage 3, beside ddp and PyTorch's FSDP."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import median

from common import HERE, dshost, execute, gpt, peak, read_rows, spread, torchrun, verdict


def bench_sharded(folder: Path, rounds: int) -> None:
    layers, width, ranks, steps = 14, 768, 4, 4

    def ours(strategy: str, *shape: object) -> tuple[float, float]:
        job = [*gpt(folder, layers, width), *shape, "--clip-norm", "none", "--log-every", 1]
        job.append("--no-plugin=ckpt")  # a save holds a copy of the state
        run = dshost(folder, *job, "--plugin", strategy, "--devices", ranks, "--max-steps", steps)
        rates = [row["time/samples_per_second"] for row in read_rows(run)]
        return peak(run), ranks / median(rates[1:])

    idle, _ = ours("ddp", "--model.layers", 1, "--model.width", 12)
    memory, seconds = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for name in ("ddp", "zero3"):
            held, step = ours(name)
            memory[name].append((held - idle) / 2**20)
            seconds[name].append(step)
        output = execute([*torchrun(ranks), HERE / "fsdp_peer.py", layers, width, steps], folder)
        seconds["PyTorch's FSDP"].append(median(json.loads(output)["seconds"][1:]))

    print(f"\ngpt {layers} x {width}, {ranks} ranks of one thread, 128 tokens a rank")
    print("| Strategy | Seconds a step | MiB a rank, above an idle one |\n|---|---|---|")
    for name, values in seconds.items():
        held_text = spread(memory[name], ",.0f") if name in memory else "not measured"
        print(f"| {name} | {spread(values, '.2f')} | {held_text} |")
    share = median(memory["zero3"]) / median(memory["ddp"])
    pace = median(seconds["zero3"]) / median(seconds["PyTorch's FSDP"])
    print(f"Target, at most 40% of ddp's memory: {share:.0%}, {verdict(share <= 0.4)}")
    print(f"Target, a step no longer than FSDP's: {pace:.2f} times, {verdict(pace <= 1)}")
