"""Drives dshost and its peers on one work. Each prepares in the background from the start."""

import json
import select
import shutil
import statistics
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from launch import HERE, ON_GPU, PYTHON, fit
from works import DSHOST_FLAGS, LOG_EVERY

WARM_UP_LIMIT = 240  # seconds, for torch.compile
PROFILED_STEPS = 20 if ON_GPU else 2


class Skipped(Exception):
    pass


class Start:
    """A work's data, and the run of no steps that holds the weights from which all start."""

    def __init__(self, work, folder, background):
        self.data = folder / work.name / "data"
        self.made = background.submit(work.make_data, self.data)
        self.run = background.submit(self.make_run, work, folder / work.name / "initial")

    def make_run(self, work, directory):
        self.made.result()
        return fit(directory, *work.flags(self.data, 0), timeout=WARM_UP_LIMIT).directory


class Dshost:
    def __init__(self, work, name, start, options):
        self.work, self.name, self.start, self.time_limit = work, name, start, options.time_limit
        self.flags = [*(DSHOST_FLAGS[name] if ON_GPU else []), *options.flags]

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
            yield fit(directory, *job, timeout=self.time_limit)
        finally:
            shutil.rmtree(directory)

    def measure(self):
        """Returns samples a second, and the mean loss over the steps that all contenders run."""
        with self.fit(self.work.steps_of(self.name)) as run:
            rows = [row for row in run.history() if row["step"] <= self.work.steps]
            losses = [row["train/loss"] for row in rows if "train/loss" in row]
            return run.summary["samples_per_second"], statistics.fmean(losses)

    def profile(self):
        # These steps come after a replay's warm-up, and between two rows of metrics.
        first = LOG_EVERY + 10
        last = first + PROFILED_STEPS - 1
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
            self.process = children.start(words, text=True, **pipes)

    def answer(self, seconds):
        in_time = select.select([self.process.stdout], [], [], seconds)[0]
        if line := in_time and self.process.stdout.readline():
            return json.loads(line)
        self.children.end(self.process)
        cause = "It exited." if in_time else f"It was ended after {seconds:g} s."
        raise RuntimeError(f"{self.log.read_text(errors='replace')}\n{cause}")

    def ask(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self.answer(self.time_limit)

    def wait_until_warm(self):
        if reason := self.answer(WARM_UP_LIMIT).get("skipped"):
            self.children.end(self.process)
            raise Skipped(reason)

    def measure(self):
        result = self.ask("measure", str(self.start.run.result()))
        return result["rate"], result["loss"]

    def profile(self):
        return self.ask("profile", PROFILED_STEPS)["table"]
