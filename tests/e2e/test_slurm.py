"""The slurm plugin under a real SLURM, which tests/slurm/sandbox runs on loopback."""

import functools
import os
import random
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from harness import DSHOST, ROOT, Run, dshost, environment, fit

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
def sandbox():
    # munged refuses a folder with private parents, such as pytest's.
    folder = Path(tempfile.mkdtemp(prefix="dshost-slurm-", dir="/tmp"))
    settings = {
        "SANDBOX_KILL_WAIT": "120",
        # A requeued job is held for this long, or until the test releases it.
        "SANDBOX_CRED_EXPIRE": "600",
        # Ports follow from job numbers, and another copy of these tests may be running.
        "SANDBOX_EXTRA_CONF": f"FirstJobId={random.randrange(1, 10000)}",
    }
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
        spy = folder / "bin" / "scontrol"
        spy.parent.mkdir()
        spy.write_text(SCONTROL_SPY.format(scontrol=shutil.which("scontrol")))
        spy.chmod(0o755)
        self.environment = {
            name: value
            for name, value in environment(SLURM_CONF=str(sandbox / "slurm.conf")).items()
            if not name.startswith(("SBATCH_", "SALLOC_", "SCANCEL_", "SQUEUE_", "SRUN_"))
        }
        self.job_path = f"{spy.parent}:{DSHOST.parent}:{os.environ['PATH']}"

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

    def ask(self, job, field):
        return self.call("squeue", "-h", "--states=all", f"--jobs={job}", f"--Format={field}")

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


def test_the_documented_script_is_signalled_requeued_and_ends_as_if_unbroken(cluster, unbroken):
    [script] = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "slurm.md").read_text(), re.S)
    (cluster.folder / "train.sbatch").write_text(script)
    job = cluster.sbatch("train.sbatch", *cluster.arguments(run_dir=None))
    [directory] = wait_for(lambda: list(cluster.folder.glob(f"runs/toy/{job}-*")))
    cluster.wait_for_steps(Run(directory))
    cluster.call("scancel", "--signal=USR1", job)
    cluster.finish(job)

    assert cluster.scontrol_calls == [["requeue", job]]
    assert "120 s before its time limit; requeue is on" in cluster.output
    assert "resuming from" in cluster.output
    assert_same(Run(directory), unbroken(2))


def test_a_signal_to_the_last_rank_of_two_a_node_requeues_once_after_the_commit(cluster):
    job = cluster.submit("-N2", "--devices", 2)
    cluster.wait_for_steps()
    os.kill(cluster.pid_of_rank(3), signal.SIGUSR1)

    assert cluster.wait_for_stop(job) == "PENDING"
    cluster.assert_saved()
    assert cluster.scontrol_calls == [["requeue", job, f"step-{cluster.run.summary['step']:08}"]]
    assert f"requeued job {job}" in cluster.output
    assert cluster.run.summary["samples"] == cluster.run.summary["step"] * 4 * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "start", "extra", "ranks"),
    [
        ("-N2", "srun", ["--devices", 2], 4),
        ("-N2 --ntasks-per-node=2", "srun --distribution=cyclic", [], 4),
        ("-N2 -n6", "srun", [], 6),  # four and two
        ("-N2 -n3", "srun", [], 3),  # two and one
        ("-N1 -n2", "srun", [], 2),
    ],
)
def test_any_layout_trains_like_as_many_local_ranks(
    cluster, unbroken, options, start, extra, ranks
):
    cluster.set_pause(0)
    cluster.steps = 10
    job = cluster.submit(options, *extra, start=start)
    assert cluster.wait_for_stop(job) == "COMPLETED"
    assert_same(cluster.run, unbroken(ranks, cluster.steps))


def test_a_task_starts_no_more_threads_than_it_has_cores(cluster):
    job = cluster.sbatch("-n1", "--wrap", "srun dshost --run-dir run --max-steps 1 toy")
    assert cluster.wait_for_stop(job) == "COMPLETED"
    assert cluster.run.config["threads"] == 1


def test_array_elements_keep_apart_and_are_requeued_alone(cluster, unbroken):
    array = cluster.submit("--array=0-2", run_dir=None)
    first, middle, last = (f"{array}_{index}" for index in range(3))
    runs = {}
    for job in (first, middle, last):
        [directory] = wait_for(lambda job=job: list(cluster.folder.glob(f"runs/toy/{job}-*")))
        runs[job] = Run(directory)
        cluster.wait_for_steps(runs[job])
    assert cluster.ask(last, "JobId") == array  # which is why its number must not be requeued

    for job in (last, first):
        cluster.call("scancel", "--signal=USR1", job)
        cluster.finish(job)
        assert_same(runs[job], unbroken(1))
    assert cluster.scontrol_calls == [["requeue", last], ["requeue", first]]
    assert [cluster.restarts(job) for job in (first, middle, last)] == [1, 0, 1]
    assert runs[middle].checkpoints == []


def test_scancel_saves_and_does_not_requeue(cluster):
    job = cluster.submit("-N2")
    cluster.wait_for_steps()
    cluster.call("scancel", job)
    assert cluster.wait_for_stop(job) == "CANCELLED"
    cluster.assert_saved()
    assert cluster.scontrol_calls == []


def test_scancel_on_the_heels_of_the_signal_is_not_undone(cluster):
    job = cluster.submit("-N1")
    cluster.wait_for_steps()
    rank = cluster.pid_of_rank(0)
    launcher = int(re.search(r"PPid:\s+(\d+)", Path(f"/proc/{rank}/status").read_text())[1])
    os.kill(rank, signal.SIGSTOP)  # until scancel's CONT
    os.kill(launcher, signal.SIGUSR1)
    wait_for(lambda: "received SIGUSR1" in cluster.output)
    cluster.call("scancel", job)

    assert cluster.wait_for_stop(job) == "CANCELLED"
    cluster.assert_saved()
    assert cluster.scontrol_calls == []
    assert "SLURM is already ending it" in cluster.output


@pytest.mark.slow
def test_a_term_on_one_node_overrules_the_signal_on_another(cluster):
    job = cluster.submit("-N2")
    cluster.wait_for_steps()
    first, second = cluster.pid_of_rank(0), cluster.pid_of_rank(1)
    os.kill(second, signal.SIGSTOP)
    os.kill(first, signal.SIGUSR1)
    os.kill(second, signal.SIGTERM)
    os.kill(second, signal.SIGCONT)

    assert cluster.wait_for_stop(job) == "FAILED"
    cluster.assert_saved()
    assert (cluster.statuses, cluster.scontrol_calls) == ([75], [])


def test_an_outside_requeue_resumes_and_is_not_repeated(cluster, unbroken):
    job = cluster.submit("-N2")
    cluster.wait_for_steps()
    cluster.call("scontrol", "requeue", job)
    cluster.finish(job)
    assert cluster.scontrol_calls == []
    assert "resuming from" in cluster.output
    assert_same(cluster.run, unbroken(2))


def test_it_stops_and_requeues_ahead_of_the_time_limit(cluster):
    job = cluster.submit("-N2 --time=10", "--slurm.margin", 595, start="SQUEUE_USERS=nobody srun")
    assert cluster.wait_for_stop(job) == "PENDING"
    cluster.assert_saved()
    assert "the time limit is near" in cluster.output
    assert len(cluster.scontrol_calls) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "extra"), [("--time=2", []), ("--time=2 --signal=USR1@50", ["--slurm.margin", 0])]
)
def test_a_run_outlasts_its_time_limit(cluster, unbroken, options, extra):
    cluster.finish(cluster.submit(f"-N2 {options}", *extra))
    assert len(cluster.scontrol_calls) == 1
    assert_same(cluster.run, unbroken(2))


@pytest.mark.slow
def test_the_time_limit_itself_saves_and_does_not_requeue(cluster):
    job = cluster.submit("-N2 --time=1", "--slurm.margin", 0)
    assert cluster.wait_for_stop(job) == "TIMEOUT"
    cluster.assert_saved()
    assert cluster.scontrol_calls == []


def test_a_job_that_never_makes_a_step_is_given_up(cluster):
    job = cluster.submit("-N1 --time=10", "--slurm.margin", 599.999, "--slurm.idle-requeues", 1)
    assert cluster.wait_for_stop(job) == "PENDING"
    cluster.release(job)
    assert cluster.wait_for_stop(job) == "FAILED"
    assert cluster.statuses[-1] == 75
    assert "still at step 0 after 2 starts" in cluster.output


@pytest.mark.parametrize("resume", ["never", pytest.param("earlier", marks=pytest.mark.slow)])
def test_a_requeue_keeps_the_progress_whatever_resume_says(cluster, unbroken, resume):
    if resume == "earlier":
        stop = ["--max-steps", STEPS, "--stop-at-step", 3]
        fit(cluster.folder / resume, *TRAINING, *stop, "toy", status=75)
    job = cluster.submit("-N1", "--resume", resume)
    cluster.wait_for_steps()
    cluster.call("scancel", "--signal=USR1", job)
    assert cluster.wait_for_stop(job) == "PENDING"
    step = cluster.run.summary["step"]
    cluster.finish(job)

    assert f"resuming from {cluster.run.directory}/checkpoints/step-{step:08}" in cluster.output
    assert not (cluster.run.directory / "set-aside").exists()
    assert cluster.run.weights_hash == unbroken(1).weights_hash


@pytest.mark.parametrize(
    ("options", "extra", "explanation"),
    [
        ("--no-requeue", [], "submit it with `sbatch --requeue`"),
        ("--requeue", ["--slurm.requeue=false"], "requeue is turned off"),
    ],
)
def test_without_requeue_it_says_so_at_the_start_and_only_saves(
    cluster, options, extra, explanation
):
    job = cluster.submit(options, *extra)
    cluster.wait_for_steps()
    wait_for(lambda: explanation in cluster.output)
    cluster.call("scancel", "--signal=USR1", job)
    assert cluster.wait_for_stop(job) == "FAILED"
    cluster.assert_saved()
    assert (cluster.statuses, cluster.scontrol_calls) == ([75], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "sent", "state"),
    [("USR2", "USR2", "PENDING"), ("INT", "INT", "PENDING"), ("USR2", "USR1", "FAILED")],
)
def test_only_the_chosen_signal_requeues(cluster, chosen, sent, state):
    job = cluster.submit("-N1", "--slurm.signal", chosen)
    cluster.wait_for_steps()
    cluster.call("scancel", f"--signal={sent}", job)
    assert cluster.wait_for_stop(job) == state
    cluster.assert_saved()


@pytest.mark.parametrize(
    ("extra", "status"),
    [
        (["--stop-at-step", 1], 75),
        (["--max-time", 0], 75),
        (["--probe.action", "term", "--probe.step", 1], 75),
        (["--probe.action", "throw", "--probe.step", 1], 1),
    ],
)
def test_other_stops_and_failures_do_not_requeue(cluster, extra, status):
    job = cluster.submit("-N1", *extra)
    assert cluster.wait_for_stop(job) == "FAILED"
    assert (cluster.statuses, cluster.scontrol_calls) == ([status], [])


def test_an_interactive_job_saves_ahead_of_its_limit_and_does_not_requeue(cluster):
    srun = [SANDBOX, "exec", cluster.sandbox, "srun", "--time=10", "--output=out"]
    with pytest.raises(subprocess.CalledProcessError, match="exit status 75"):
        arguments = cluster.arguments("--slurm.margin", 599)
        cluster.call(*srun, "dshost", *arguments, PATH=cluster.job_path)
    cluster.assert_saved()
    assert "requeue is off in an interactive job" in cluster.output
    assert cluster.scontrol_calls == []


def test_a_failed_scontrol_is_reported_and_loses_nothing(cluster, unbroken):
    (cluster.folder / "scontrol-is-down").touch()
    job = cluster.submit("-N1")
    cluster.wait_for_steps()
    cluster.call("scancel", "--signal=USR1", job)
    assert cluster.wait_for_stop(job) == "FAILED"
    assert cluster.statuses == [75]
    assert "Unable to contact slurm controller" in cluster.output

    [advice] = re.findall(r"to go on, run `(.*)`", cluster.output)
    cluster.call(*advice.split())
    cluster.finish(job)
    assert_same(cluster.run, unbroken(1))


def test_a_forgotten_srun_is_explained_and_waits_for_nobody(cluster, unbroken):
    cluster.set_pause(0)
    job = cluster.submit("-N2 -n2 --time=10", "--slurm.margin", "1h", start="")
    assert cluster.wait_for_stop(job) == "COMPLETED"
    assert "has 2 nodes, but dshost was started without srun" in cluster.output
    assert "--slurm.margin leaves nothing of the time limit of 600 s; using 120 s" in cluster.output
    assert_same(cluster.run, unbroken(1))


def test_the_meeting_place_can_be_chosen(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        # Task 1 fails before it could connect, so that only task 0 meets the port.
        start = "srun bash -c '[[ $SLURM_PROCID == 0 ]] && exec \"$@\"' -"
        job = cluster.submit("-N2", "--slurm.host", "localhost", "--slurm.port", port, start=start)
        assert cluster.wait_for_stop(job) == "FAILED"
    assert f"port {port}: Address already in use" in cluster.output


def test_without_slurms_tools_it_warns_and_trains(tmp_path):
    variables = {"SLURM_JOB_ID": "7", "PATH": str(tmp_path)}
    run = fit(tmp_path / "run", "--max-steps", 1, "toy", env=variables)
    assert "the time limit of job 7 is unknown" in run.stderr
    assert "cannot run squeue" in run.stderr


def test_a_damaged_variable_is_named(tmp_path):
    result = dshost("toy", cwd=tmp_path, env={"SLURM_JOB_ID": "7; true"}, status=2)
    assert "SLURM_JOB_ID: '7; true' is not a 32-bit number" in result.stderr


def test_outside_a_job_the_plugin_does_nothing(tmp_path):
    run = fit(tmp_path, "--plugin", "slurm", "--stop-at-step", 1, "toy", status=75)
    assert "slurm:" not in run.stderr
