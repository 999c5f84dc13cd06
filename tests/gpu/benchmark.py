"""dshost beside its peers on one GPU: the same weights, batches, precision and optimizer."""

import importlib.util
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from launch import DEVICE, ON_GPU, fit, make_images, make_tokens
from networks import Gpt, Mlp, Shape, in_order, train

WARM_UP_STEPS = 10  # as in dshost's samples_per_second
RATE = 3e-4
LOSS_TOLERANCE = 0.02


@dataclass
class Work:
    name: str
    flags: list
    make_network: Callable
    data: tuple
    batch_size: int
    steps: int
    peers: tuple
    clip: float | None = None
    precision: str = "fp32"
    flops_per_sample: int = 0


def choose_work(folder, trial):
    """A trial is too small to time: it only shows that every part runs."""

    def gpt(name, shape, steps, peers, precision):
        shape = Shape(1, 32, 2, 16, 101) if trial else shape
        steps = 14 if trial else steps
        data = make_tokens(folder / name, 8 * steps, shape.context, shape.vocab)
        flags = [*shape.flags(folder / name), "--optim.beta2=0.999", "--clip-norm=1"]
        flops = shape.flops_per_sample() if precision == "bf16" else 0
        return Work(name, flags, partial(Gpt, shape), data, 8, steps, peers, 1, precision, flops)

    steps = 14 if trial else 900
    mlp = ["fashion_mnist", "--model.data", folder, "--sched.name=constant"]
    mlp += ["--optim.weight-decay=0"]
    yield Work("mlp", mlp, Mlp, make_images(folder, 64 * steps), 64, steps, ("Lightning", "eager"))
    yield gpt("gpt 4 x 128", Shape(4, 128, 4, 128, 256), 300, ("Lightning", "eager"), "fp32")
    gpt2 = Shape(12, 768, 12, 1024, 50304)
    yield gpt("GPT-2 small, bf16", gpt2, 50, ("eager", "torch.compile"), "bf16")


class Clock:
    """Times the steps after the warm-up, waiting for the device only at their two ends."""

    def __init__(self, steps):
        self.steps, self.done, self.times = steps, 0, []

    def tick(self):
        self.done += 1
        if self.done in (WARM_UP_STEPS, self.steps):
            if ON_GPU:
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def steps_per_second(self):
        return (self.steps - WARM_UP_STEPS) / (self.times[1] - self.times[0])


def train_with_lightning(network, optimizer, batches, clip, clock):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            loss = self.network(*batch)
            losses.append(loss.detach())
            return loss

        # Its own gradient_clip_val refuses a fused optimizer in some precisions.
        def on_before_optimizer_step(self, optimizer):
            if clip:
                torch.nn.utils.clip_grad_norm_(self.parameters(), clip)

        def on_train_batch_end(self, *_):
            clock.tick()

        def configure_optimizers(self):
            return optimizer

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(
            accelerator=DEVICE, devices=1, max_epochs=1, enable_checkpointing=False, **quiet
        )
        trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))
    return torch.stack(losses).tolist()


def run_peer(peer, work, initial, trial):
    """Returns samples a second, and the mean loss."""
    network = work.make_network()
    network.load_state_dict(initial)
    optimizer = torch.optim.AdamW(network.to(DEVICE).parameters(), RATE, weight_decay=0, fused=True)
    data = [tensor.pin_memory() if ON_GPU else tensor for tensor in work.data]
    batches, clock = in_order(data, work.batch_size, work.steps), Clock(work.steps)
    if peer == "Lightning":
        losses = train_with_lightning(network, optimizer, batches, work.clip, clock)
    else:
        if peer == "torch.compile":
            network.compile(backend="eager" if trial else "inductor")
        losses = train(network, optimizer, batches, work.clip, work.precision, clock.tick)
    return clock.steps_per_second() * work.batch_size, statistics.fmean(losses)


def run_dshost(directory, work, steps):
    job = [*work.flags, "--data.shuffle=false", "--limit-val-batches=0", f"--optim.lr={RATE}"]
    job += ["--batch-size", work.batch_size, "--precision", work.precision, "--max-steps", steps]
    return fit(directory, *job, "--plugin=ckpt", "--ckpt.every-epochs=0")


def measure(work, repeats, trial):
    """Returns each contender's rates, and why any peer was skipped."""
    rates, skipped = {name: [] for name in ("dshost", *work.peers)}, {}
    if "Lightning" in work.peers and importlib.util.find_spec("lightning") is None:
        skipped["Lightning"] = "it is not installed"
    with tempfile.TemporaryDirectory() as folder:
        initial = run_dshost(folder, work, 0).weights()
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            run = run_dshost(folder, work, work.steps)
            rates["dshost"].append(run.summary["samples_per_second"])
            expected = statistics.fmean(run.series("train/loss"))
        for peer in (peer for peer in work.peers if peer not in skipped):
            try:
                rate, loss = run_peer(peer, work, initial, trial)
            except RuntimeError as error:
                # It needs a C compiler and Python's headers.
                if peer != "torch.compile":
                    raise
                skipped[peer] = str(error).strip().splitlines()[0]
                continue
            if not abs(loss - expected) <= LOSS_TOLERANCE * expected:
                raise AssertionError(f"{work.name}: {peer}'s loss is {loss}, dshost's {expected}")
            rates[peer].append(rate)
            torch.cuda.empty_cache()
    return rates, skipped


def product_rate(size):
    """The FLOP/s of a large bf16 matrix product: what this device can reach at all."""
    matrix, clock = torch.randn(size, size, device=DEVICE).bfloat16(), Clock(60)
    for _ in range(clock.steps):
        matrix @ matrix
        clock.tick()
    return 2 * size**3 * clock.steps_per_second()


def main(repeats, peak_tflops, trial):
    torch.set_num_threads(1)
    peak = peak_tflops * 1e12 if peak_tflops else product_rate(64 if trial else 8192)
    source = "given" if peak_tflops else "measured on a bf16 product"
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, torch {torch.__version__}")
    print(f"MFU is of {peak / 1e12:.3g} TFLOP/s, {source}; medians of {repeats}")
    if trial:
        print("This is a trial with tiny models: its figures mean nothing.")
    print(
        "\n| Work | Trainer | Samples a second | Range | dshost's ratio | MFU |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory(prefix="dshost-gpu-") as folder:
        for work in choose_work(Path(folder), trial):
            rates, skipped = measure(work, repeats, trial)
            for name, found in rates.items():
                if name in skipped:
                    print(f"| {work.name} | {name} | skipped: {skipped[name]} | | | |", flush=True)
                    continue
                rate = statistics.median(found)
                ratio = statistics.median(rates["dshost"]) / rate
                use = f"{rate * work.flops_per_sample / peak:.1%}" if work.flops_per_sample else ""
                cells = f"{rate:.1f} | {min(found):.1f} to {max(found):.1f} | {ratio:.2f} | {use}"
                print(f"| {work.name} | {name} | {cells} |", flush=True)
