"""Measures dshost beside its peers, in turns, on this machine. Run nothing else meanwhile."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from typing import Any

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ["DSHOST_BUILD"])
ONE_CPU_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def execute(command: list[object], folder: Path) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, cwd=folder, env=ONE_CPU_THREAD, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} ended with {result.returncode}:\n{result.stderr}")
    return result.stdout


def dshost(folder: Path, *arguments: object) -> Path:
    directory = Path(tempfile.mkdtemp(dir=folder))
    command = [BUILD / "bin/dshost", "--run-dir", directory, "--threads", 1, *arguments]
    execute([*command, "--limit-val-batches", 0], folder)
    return directory


def peer(folder: Path, script: str, *arguments: object) -> Any:
    return json.loads(execute([sys.executable, HERE / script, *arguments], folder))


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def read_rows(run: Path) -> list[Any]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def peak(run: Path) -> float:
    profiles = run.glob("profile/rank-?.json")
    return max(float(read_json(path)["peak_resident_bytes"]) for path in profiles)


def gpt(folder: Path, layers: int, width: int) -> list[object]:
    """A profiled model of bytes that takes one window of 128 a step."""
    text = folder / "text"
    text.write_bytes(bytes(range(256)) * 4096)
    shape = ["--model.layers", layers, "--model.width", width, "--model.heads", width // 64]
    return ["gpt", "--model.data", text, *shape, "--batch-size", 1, "--plugin", "profile"]


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def products_milliseconds() -> float:
    """What the matrix products of one mlp step take by themselves, at best, in LibTorch."""
    import torch

    torch.set_num_threads(1)
    products = []
    for inputs, outputs in ((784, 256), (256, 128), (128, 10)):
        x, w, g = torch.randn(64, inputs), torch.randn(outputs, inputs), torch.randn(64, outputs)
        products += [(x, w.T), (g.T, x)] + ([(g, w)] if inputs != 784 else [])
    return 1e3 * min(timeit.repeat(lambda: [a @ b for a, b in products], number=1, repeat=500))


def bench_mlp(folder: Path, rounds: int) -> None:
    steps = 2 * 938
    job = ["fashion_mnist", "--sched.name", "constant", "--optim.lr", 0.001]
    weights = dshost(folder, *job, "--max-steps", 0) / "model.safetensors"

    def ours(*options: str) -> dict[str, float]:
        # 67 divides an epoch's 938 steps, so every row's mean is over as many of them.
        fixed = [
            "--plugin",
            "ckpt",
            "--data.shuffle=false",
            "--max-steps",
            steps,
            "--log-every",
            67,
        ]
        run = dshost(folder, *job, *fixed, *options)
        summary = read_json(run / "summary.json")

        loss = fmean(row["train/loss"] for row in read_rows(run))
        return {"samples_per_second": summary["samples_per_second"], "loss": loss}

    contestants: dict[str, Callable[[], dict[str, float]]] = {
        "dshost": ours,
        "dshost --cpu.matmul libtorch": lambda: ours("--cpu.matmul", "libtorch"),
        "dshost --cpu.matmul onednn": lambda: ours("--cpu.matmul", "onednn"),
        "Lightning": lambda: peer(folder, "mlp_peer.py", "lightning", weights, steps),
        "Lightning, bare": lambda: peer(folder, "mlp_peer.py", "lightning-bare", weights, steps),
        "PyTorch loop": lambda: peer(folder, "mlp_peer.py", "loop", weights, steps),
    }
    rates, losses = defaultdict(list), {}
    for _ in range(rounds):
        for name, measure in contestants.items():
            result = measure()
            rates[name].append(result["samples_per_second"])
            losses[name] = result["loss"]

    print(f"\nmlp, batch 64, one rank, one thread, {steps} steps")
    print("| Trainer | Samples a second | ms a step | dshost's lead | Mean loss |")
    print("|---|---|---|---|---|")
    lead = {name: median(rates["dshost"]) / median(values) for name, values in rates.items()}
    for name, values in rates.items():
        figures = f"{spread(values, ',.0f')} | {64e3 / median(values):.2f} | {lead[name]:.2f}x"
        print(f"| {name} | {figures} | {losses[name]:.4f} |")
    print(f"The step's matrix products alone take {products_milliseconds():.2f} ms.")
    print(f"Target, 3 times Lightning: {verdict(lead['Lightning'] >= 3)}")
    if max(losses.values()) > 1.02 * min(losses.values()):
        sys.exit("The losses disagree, so the trainers did not do the same work.")


def bench_checkpoint(folder: Path, rounds: int) -> None:
    # Saves are far enough apart for each write to end before the next, as they are in real runs.
    job = [*gpt(folder, layers=12, width=768), "--max-steps", 25]
    saving = ["--plugin", "ckpt", "--ckpt.every", 8, "--ckpt.keep", 1]

    plain_peak = peak(dshost(folder, *job))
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


def bench_sharded(folder: Path, rounds: int) -> None:
    layers, width, ranks, steps = 14, 768, 4, 4

    def ours(strategy: str, *shape: object) -> tuple[float, float]:
        job = [*gpt(folder, layers, width), *shape, "--clip-norm", "none", "--log-every", 1]
        run = dshost(folder, *job, "--plugin", strategy, "--devices", ranks, "--max-steps", steps)
        rates = [row["time/samples_per_second"] for row in read_rows(run)]
        return peak(run), ranks / median(rates[1:])

    idle, _ = ours("ddp", "--model.layers", 1, "--model.width", 12)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    memory, seconds = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for name in ("ddp", "zero3"):
            held, step = ours(name)
            memory[name].append((held - idle) / 2**20)
            seconds[name].append(step)
        output = execute([*torchrun, HERE / "fsdp_peer.py", layers, width, steps], folder)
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


def bench_sampler(folder: Path, rounds: int) -> None:
    print("\nThe sampler")
    for _ in range(rounds):
        print(execute([BUILD / "tests/bin/sampler_bench"], folder), end="")


BENCHMARKS = {
    "mlp": bench_mlp,
    "checkpoint": bench_checkpoint,
    "sharded": bench_sharded,
    "sampler": bench_sampler,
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
