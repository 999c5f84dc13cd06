"""One peer of dshost on one work, in a process that stays warm between its turns.

usage: peer.py WORK PEER

Each line of input is the JSON of a method of Peer and its arguments. Each line of output is the
JSON of an answer.
"""

import collections
import gc
import importlib.util
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from launch import CPU, DEVICE, ON_GPU, Run
from networks import in_order, train
from works import RATE, TRAINER_OPTIONS, WARM_UP_STEPS, WORKS


class Clock:
    """Times the steps after the warm-up, waiting for the device only at their two ends."""

    def __init__(self, steps, once_warm=lambda: None):
        self.steps, self.once_warm, self.done, self.times = steps, once_warm, 0, []

    def tick(self):
        self.done += 1
        if self.done in (WARM_UP_STEPS, self.steps):
            if ON_GPU:
                torch.cuda.synchronize()
            if self.done == WARM_UP_STEPS:
                self.once_warm()
            self.times.append(time.perf_counter())

    def steps_per_second(self):
        return (self.steps - WARM_UP_STEPS) / (self.times[1] - self.times[0])


def make_trainer(name, precision):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    arguments = {"accelerator": DEVICE, "devices": 1, "max_epochs": 1, "logger": False}
    arguments |= {f"enable_{x}": False for x in ("progress_bar", "model_summary", "checkpointing")}
    arguments["precision"] = {"fp32": "32-true", "bf16": "bf16-mixed"}[precision]
    if name == "Lightning":
        # It would otherwise start MPI, if mpi4py is installed.
        return lightning.Trainer(plugins=[LightningEnvironment()], **arguments)
    import dshost

    return dshost.Trainer(options=TRAINER_OPTIONS[name] if ON_GPU else CPU, **arguments)


def train_module(name, work, network, optimizer, batches, clock):
    import lightning

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            loss = self.network(*batch)
            self.log("loss", loss)
            return loss

        # Its own gradient_clip_val refuses a fused optimizer in some precisions.
        def on_before_optimizer_step(self, optimizer):
            if work.clip:
                torch.nn.utils.clip_grad_norm_(self.parameters(), work.clip)

        def on_train_batch_end(self, outputs, *_):
            losses.append(outputs["loss"])
            clock.tick()

        def configure_optimizers(self):
            return optimizer

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        make_trainer(name, work.precision).fit(Module(), loader)
    return torch.stack(losses).tolist()


class Graphed(torch.nn.Module):
    """A network compiled into CUDA graphs, whose next replay would overwrite the loss."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, *batch):
        torch.compiler.cudagraph_mark_step_begin()
        return self.network(*batch).clone()


class Peer:
    def __init__(self, work, name):
        self.work, self.name = work, name
        with tempfile.TemporaryDirectory() as folder:
            data = work.make_data(Path(folder))
        self.data = [tensor.pin_memory() if ON_GPU else tensor for tensor in data]
        self.home = "cpu" if work.is_large else DEVICE  # of the network, between turns
        self.network = work.make_network().to(self.home)
        for parameter in self.network.parameters():
            torch.nn.init.normal_(parameter, std=0.02)
        self.uses_lightning = name == "Lightning" or name in TRAINER_OPTIONS
        self.compiles = name in ("torch.compile", "reduce-overhead")
        if self.compiles:
            mode = {"mode": name} if name == "reduce-overhead" else {}
            self.network.compile(**(mode if ON_GPU else {"backend": "eager"}))

    def train(self, clock):
        work, network = self.work, self.network.to(DEVICE)
        optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=0, fused=True)
        batches = in_order(self.data, work.batch_size, clock.steps)
        if self.uses_lightning:
            return train_module(self.name, work, network, optimizer, batches, clock)
        if self.name == "reduce-overhead":
            network = Graphed(network)
        return train(network, optimizer, batches, work.clip, work.precision, clock.tick)

    def make_room(self):
        self.network.zero_grad()
        self.network.to(self.home)
        gc.collect()
        torch.cuda.empty_cache()

    def warm_up(self):
        if self.uses_lightning and importlib.util.find_spec("lightning") is None:
            return {"skipped": "it is not installed"}
        try:
            self.train(Clock(4))
        except RuntimeError as error:
            # Compiling needs a C compiler and Python's headers.
            if not self.compiles:
                raise
            return {"skipped": str(error).strip().splitlines()[0]}
        return {}

    def measure(self, initial_run):
        self.network.load_state_dict(Run(Path(initial_run), "").weights())
        clock = Clock(self.work.steps)
        loss = statistics.fmean(self.train(clock))
        return {"rate": clock.steps_per_second() * self.work.batch_size, "loss": loss}

    def profile(self, steps):
        """The table that the kernel_times plugin writes."""
        kind = "CUDA" if ON_GPU else "CPU"
        activity = getattr(torch.profiler.ProfilerActivity, kind)
        profiler = torch.profiler.profile(activities=[activity])
        clock = Clock(WARM_UP_STEPS + steps, profiler.start)
        self.train(clock)
        profiler.stop()
        calls, times = collections.Counter(), collections.Counter()
        for event in profiler.events():
            if event.device_type.name == kind and not event.is_user_annotation:
                calls[event.name] += 1
                times[event.name] += event.time_range.elapsed_us() / steps
        wall = 1e6 / clock.steps_per_second()
        lines = [
            f"{times.total():.1f} us of kernels in a step of {wall:.1f} us, over {steps} steps"
        ]
        lines += ["us a step    calls  kernel"]
        lines += [
            f"{us:9.1f} {calls[name] / steps:8.2f}  {name}" for name, us in times.most_common()
        ]
        return {"table": "\n".join(lines)}


def main(work, name):
    # Whatever a library prints must not be taken for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    torch.set_num_threads(1)
    peer = Peer(WORKS[work], name)
    for method, *arguments in map(json.loads, sys.stdin):
        result = getattr(peer, method)(*arguments)
        peer.make_room()
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
