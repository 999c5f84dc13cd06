"""Fixtures for a real SLURM, which tests/slurm/sandbox runs on loopback.

The tests import this before they name it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import functools
import os
import random
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from harness import DSHOST, ROOT, Run, environment, fit
from manual import blocks_of, used_by

SANDBOX = ROOT / "tests" / "slurm" / "sandbox"
CANNOT_RUN_HERE = 77
STEPS = 400
TRAINING = ["--max-epochs", 1000, "--log-every", 1, "--model.dropout", 0.2]
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}

# Notes each call from inside a job, and the checkpoint that was committed at that moment.
SCONTROL_SPY = """#!/bin/bash
echo "$* $(readlink run/checkpoints/last)" >> scontrol-calls
if [[ -e scontrol-is-down ]]; then echo "Unable to contact slurm controller" >&2; exit 1; fi
exec {scontrol} "$@"
"""

# A container as dshost meets one: its runtime forks, and SLURM's programs are not inside.
APPTAINER = """#!/bin/bash
while [[ $1 != *.sif ]]; do shift; done
exec timeout --foreground 1000 env PATH={inside} "${{@:2}}"
"""

PARTITIONS = """
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def documented_scripts():
    """The batch script for the dshost command, and the same for a container."""
    page = "docs/guides/slurm.md"
    [script] = [block.text for block in blocks_of(page) if block.file == "train.sbatch"]
    return [script[: script.index("\nsrun ") + 1] + line for line in used_by(__file__, page)]


def wait_for(condition, seconds=240):
    """Unlike the harness's, it leaves the controller time to breathe."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


def text_of(path):
    return path.read_text() if path.exists() else ""


@pytest.fixture(scope="module")
def sandbox(request):
    """A module's SANDBOX_SETTINGS add to these."""
    # munged refuses a folder with private parents, such as pytest's.
    folder = Path(tempfile.mkdtemp(prefix="dshost-slurm-", dir="/tmp"))
    settings = {
        "SANDBOX_GPUS": "4",
        "SANDBOX_KILL_WAIT": "120",
        # A requeued job is held for this long, or until the test releases it.
        "SANDBOX_CRED_EXPIRE": "600",
        # Ports follow from job numbers, and another copy of these tests may be running.
        "SANDBOX_EXTRA_CONF": f"FirstJobId={random.randrange(1, 10000)}{PARTITIONS}",
    } | getattr(request.module, "SANDBOX_SETTINGS", {})
    try:
        started = subprocess.run(
            [SANDBOX, "start", folder],
            env=environment(**settings),
            capture_output=True,
            text=True,
            check=False,
        )
        if started.returncode == CANNOT_RUN_HERE and os.environ.get("CI") != "true":
            pytest.skip(started.stderr.strip())
        assert started.returncode == 0, started.stderr
        yield folder
    finally:
        subprocess.run([SANDBOX, "stop", folder], env=environment(), check=False)
        shutil.rmtree(folder)


class Cluster:
    """One test's use of the sandbox. Jobs crawl until `release`, so none ends before its signal."""

    def __init__(self, sandbox, folder):
        self.sandbox = sandbox
        self.folder = folder
        self.run = Run(folder / "run")
        self.steps = STEPS
        self.set_pause(0.5)
        self.add_program("scontrol", SCONTROL_SPY.format(scontrol=shutil.which("scontrol")))
        self.add_program("apptainer", APPTAINER.format(inside=DSHOST.parent))
        self.environment = {
            name: value
            for name, value in environment(SLURM_CONF=str(sandbox / "slurm.conf")).items()
            if not name.startswith(("SBATCH_", "SALLOC_", "SCANCEL_", "SQUEUE_", "SRUN_"))
        }
        self.job_path = f"{folder / 'bin'}:{DSHOST.parent}:{os.environ['PATH']}"

    def add_program(self, name, text):
        """For the jobs alone."""
        program = self.folder / "bin" / name
        program.parent.mkdir(exist_ok=True)
        program.write_text(text)
        program.chmod(0o755)

    def set_pause(self, seconds):
        (self.folder / "pace.json").write_text(f'{{"probe.pause": {seconds}}}')

    def call(self, *words, **variables):
        return subprocess.run(
            list(map(str, words)),
            cwd=self.folder,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout.strip()

    def arguments(self, *extra, run_dir="run"):
        place = ["--run-dir", run_dir] if run_dir else []
        pace = ["--plugin", "probe", "--config", "pace.json"]
        training = [*TRAINING, "--max-steps", self.steps, "--threads", 1]
        return [*map(str, [*training, *pace, *place, *extra]), "toy"]

    def sbatch(self, *words):
        return self.call("sbatch", "--parsable", "--output=out", *words, PATH=self.job_path)

    def submit(self, options, *extra, start="srun", run_dir="run"):
        """The script outlives a TERM, to note the exit status."""
        line = f"{start} dshost {shlex.join(self.arguments(*extra, run_dir=run_dir))}"
        script = f"trap : TERM; {line}; status=$?; echo $status >> statuses; exit $status"
        return self.sbatch("--open-mode=append", *options.split(), "--wrap", script)

    def submit_script(self, script, *options, extra=(), run_dir="run"):
        (self.folder / "train.sbatch").write_text(script)
        return self.sbatch(*options, "train.sbatch", *self.arguments(*extra, run_dir=run_dir))

    def preempt(self):
        self.sbatch("--partition=urgent", "-N2", "--exclusive", "--output=/dev/null", "--wrap=true")

    def ask(self, job, field):
        """Of a heterogeneous job's first component."""
        answer = self.call("squeue", "-h", "--states=all", f"--jobs={job}", f"--Format={field}")
        return answer.partition("\n")[0].strip()

    def restarts(self, job):
        return int(self.ask(job, "RestartCnt"))

    def wait_for_steps(self, run=None):
        history = (run or self.run).directory / "metrics.jsonl"
        wait_for(lambda: text_of(history).count("\n") >= 2)

    def wait_for_stop(self, job):
        """Returns PENDING if it was requeued, and else the state that it ended in."""

        def stopped():
            state = self.ask(job, "State")
            requeued = state == "PENDING" and self.ask(job, "Reason") == "BeginTime"
            return (requeued or state in ENDED) and state

        return wait_for(stopped)

    def release(self, job, pause=0):
        self.set_pause(pause)
        before = self.restarts(job)
        # A node refuses a job in the very second in which it ended it.
        self.call("scontrol", "update", f"JobId={job}", "StartTime=now+2")
        wait_for(lambda: self.ask(job, "State") != "PENDING" or self.restarts(job) > before)

    def finish(self, job):
        assert self.wait_for_stop(job) == "PENDING"
        self.release(job)
        assert self.wait_for_stop(job) == "COMPLETED"

    def pid_of_rank(self, rank):
        log = (self.run.directory / "logs" / f"rank-{rank}.log").read_text()
        return int(re.findall(r", pid (\d+)", log)[-1])

    def assert_saved(self):
        assert self.run.summary["status"] == "stopped"
        assert self.run.checkpoints[-1] == self.run.summary["step"] < STEPS

    @property
    def output(self):
        return text_of(self.folder / "out")

    @property
    def statuses(self):
        return list(map(int, text_of(self.folder / "statuses").split()))

    @property
    def scontrol_calls(self):
        return [line.split() for line in text_of(self.folder / "scontrol-calls").splitlines()]


@pytest.fixture
def cluster(sandbox, tmp_path):
    cluster = Cluster(sandbox, tmp_path)
    yield cluster
    print(cluster.output)
    cluster.call("scancel", "--user=root")
    wait_for(lambda: not cluster.call("squeue", "-h"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The same training without SLURM, by number of ranks."""

    @functools.cache
    def train(ranks, steps=STEPS):
        folder = tmp_path_factory.mktemp("unbroken")
        return fit(folder, *TRAINING, "--max-steps", steps, "--devices", ranks, "toy")

    return train


def assert_same(run, expected):
    assert run.summary["status"] == "finished"
    assert run.weights_hash == expected.weights_hash
    assert run.history() == expected.history()
