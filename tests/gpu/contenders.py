"""Drives dshost and its peers on one work. Each prepares in the background from the start."""

import json
import re
import select
import shutil
import statistics
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from launch import CPU, HERE, ON_DEVICE, ON_GPU, PYTHON, environment_for_python, fit
from works import DSHOST_FLAGS, WARM_UP_STEPS

WARM_UP_LIMIT = 240  # seconds, for torch.compile
PROFILED_STEPS = 20 if ON_GPU else 2


class Skipped(Exception):
    pass


@dataclass
class Measurement:
    rate: float  # in samples a second
    loss: float  # the mean over the steps that all contenders run
    remark: str = ""


class Start:
    """A work's data, and the run of no steps that holds the weights from which all start."""

    def __init__(self, work, folder, background):
        self.data = folder / work.name / "data"
        self.made = background.submit(work.make_data, self.data)
        self.run = background.submit(self.make_run, work, folder / work.name / "initial")

    def make_run(self, work, directory):
        self.made.result()
        # The tests have the GPU meanwhile, and the first weights are the same on every device.
        device = CPU if work.is_large else ON_DEVICE
        job = work.flags(self.data, 0)
        return fit(directory, *job, device=device, timeout=WARM_UP_LIMIT).directory


class Dshost:
    def __init__(self, work, name, start, options):
        self.work, self.name, self.start, self.time_limit = work, name, start, options.time_limit
        flags = DSHOST_FLAGS[name] if ON_GPU else []
        if work.is_large:
            # A graph may not fit beside the eager steps' memory, and the rate is wanted either way.
            flags = [flag.replace("--replay=on", "--replay=auto") for flag in flags]
        self.flags = [*flags, *options.flags]

    def wait_until_warm(self):
        self.start.run.result()

    @contextmanager
    def fit(self, steps, *arguments):
        directory = Path(tempfile.mkdtemp())
        job = [
            *self.work.flags(self.start.data, steps),
            "--no-plugin=ckpt",
            *self.flags,
            *arguments,
        ]
        try:
            if self.work.is_large:
                yield self.fit_without_results(directory, job, steps)
            else:
                yield fit(directory, *job, timeout=self.time_limit)
        finally:
            shutil.rmtree(directory)

    def fit_without_results(self, directory, job, steps):
        """Fails on purpose a step later, since writing the weights would outlast the training."""
        fault = ["--plugin=host_fault", "--host_fault.how=fail", "--host_fault.step", steps + 1]
        job = [*job, *fault, "--max-steps", steps + 1]
        run = fit(directory, *job, status=1, timeout=self.time_limit)
        if "the kettle is empty" not in run.stderr:
            raise RuntimeError(run.stderr)
        return run

    def measure(self):
        with self.fit(self.work.steps_of(self.name)) as run:
            rows = [row for row in run.rows() if "train/loss" in row]
            losses = [row["train/loss"] for row in rows if row["step"] <= self.work.steps]
            if self.work.is_large:
                timed = [row for row in rows if row["step"] > WARM_UP_STEPS]
                rate = statistics.harmonic_mean([row["time/samples_per_second"] for row in timed])
            else:
                rate = run.summary["samples_per_second"]
            remark = "".join(re.findall("steps run eagerly.*", run.stderr)[:1])
            return Measurement(rate, statistics.fmean(losses), remark)

    def profile(self):
        # These steps come after a replay's warm-up, and between two rows of metrics.
        first = self.work.log_every + 11
        last = first + min(PROFILED_STEPS, max(2, self.work.log_every - 1)) - 1
        steps = [f"--kernel_times.first={first}", f"--kernel_times.last={last}"]
        with self.fit(last + 1, "--plugin=kernel_times", *steps) as run:
            return (run.directory / "kernel-times-0.txt").read_text()


class Peer:
    """The other end of peer.py."""

    def __init__(self, work, name, start, options, children):
        self.start, self.time_limit, self.children = start, options.time_limit, children
        self.log = Path(tempfile.mkdtemp()) / "log"
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            words = [*PYTHON, HERE / "peer.py", work.name, name]
            self.process = children.start(words, text=True, env=environment_for_python(), **pipes)
        # A large work's peers would not fit on the GPU beside each other and the tests.
        self.warms_up_early = not work.is_large
        if self.warms_up_early:
            self.send("warm_up")

    def send(self, *request):
        # If it has exited, `answer` says why.
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def answer(self, seconds):
        in_time = select.select([self.process.stdout], [], [], seconds)[0]
        if line := in_time and self.process.stdout.readline():
            return json.loads(line)
        self.children.end(self.process)
        cause = "It exited." if in_time else f"It was ended after {seconds:g} s."
        raise RuntimeError(f"{self.log.read_text(errors='replace')}\n{cause}")

    def ask(self, *request):
        self.send(*request)
        return self.answer(self.time_limit)

    def wait_until_warm(self):
        if not self.warms_up_early:
            self.send("warm_up")
        if reason := self.answer(WARM_UP_LIMIT).get("skipped"):
            self.children.end(self.process)
            raise Skipped(reason)

    def measure(self):
        return Measurement(**self.ask("measure", str(self.start.run.result())))

    def profile(self):
        return self.ask("profile", PROFILED_STEPS)["table"]
