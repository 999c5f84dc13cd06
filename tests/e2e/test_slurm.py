"""What stops a SLURM job, and which stops requeue it."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import Run, dshost, fit
from slurm_cluster import (
    SANDBOX,
    STEPS,
    TRAINING,
    assert_same,
    documented_scripts,
    text_of,
    wait_for,
)

pytest_plugins = ["slurm_cluster"]

FLAKY_SQUEUE = """#!/bin/bash
if rm squeue-is-down 2>/dev/null; then echo "Socket timed out" >&2; exit 1; fi
exec {squeue} "$@"
"""


def test_the_documented_script_is_signalled_requeued_and_ends_as_if_unbroken(cluster, unbroken):
    job = cluster.submit_script(documented_scripts()[0], run_dir=None)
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
    assert cluster.scontrol_calls == [["requeue", last], ["requeue", cluster.ask(first, "JobId")]]
    assert [cluster.restarts(job) for job in (first, middle, last)] == [1, 0, 1]
    assert runs[middle].checkpoints == []


@pytest.mark.parametrize(
    "start", ["srun", pytest.param("dshost-srun apptainer exec a.sif", marks=pytest.mark.slow)]
)
def test_a_job_submitted_by_an_array_element_is_itself(cluster, start):
    line = shlex.join([*start.split(), "dshost", *cluster.arguments(run_dir=None)])
    (cluster.folder / "child").write_text(f"#!/bin/sh\n{line}\n")
    submit = "sbatch --parsable --output=out --time=20 child > child-id; sleep 1000"
    parent = cluster.sbatch("--array=3", "--time=4", "--wrap", submit) + "_3"
    job = wait_for(lambda: text_of(cluster.folder / "child-id").strip())
    [directory] = wait_for(lambda: list(cluster.folder.glob("runs/toy/*")))
    assert directory.name.startswith(f"{job}-")
    cluster.wait_for_steps(Run(directory))
    cluster.call("scancel", "--signal=USR1", job)

    assert cluster.wait_for_stop(job) == "PENDING"
    assert "120 s before its time limit" in cluster.output
    assert (cluster.ask(parent, "State"), cluster.restarts(parent)) == ("RUNNING", 0)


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


@pytest.mark.parametrize(
    "start", ["srun", pytest.param("dshost-srun apptainer exec a.sif", marks=pytest.mark.slow)]
)
def test_one_failed_squeue_does_not_cost_the_deadline(cluster, start):
    cluster.add_program("squeue", FLAKY_SQUEUE.format(squeue=shutil.which("squeue")))
    (cluster.folder / "squeue-is-down").touch()
    job = cluster.submit("-N1 --time=10", "--slurm.margin", 599, start=start)
    assert cluster.wait_for_stop(job) == "PENDING"
    assert "Socket timed out" in cluster.output
    cluster.assert_saved()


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


def test_without_slurms_tools_it_warns_and_trains(tmp_path):
    variables = {"SLURM_JOB_ID": "7", "PATH": str(tmp_path)}
    run = fit(tmp_path / "run", "--max-steps", 1, "toy", env=variables)
    assert "the time limit of job 7 is unknown" in run.stderr
    assert "cannot run squeue" in run.stderr


def test_without_slurms_tools_its_variables_give_the_deadline(tmp_path):
    now = int(time.time())
    limit = {"SLURM_JOB_START_TIME": str(now - 9000), "SLURM_JOB_END_TIME": str(now + 1000)}
    variables = {"SLURM_JOB_ID": "7", "PATH": str(tmp_path)} | limit
    run = fit(tmp_path / "run", "--slurm.margin", 1000, "toy", env=variables, status=75)
    assert "the time limit is near" in run.stderr
    assert "start it with dshost-srun" in run.stderr


def test_a_damaged_variable_is_named(tmp_path):
    result = dshost("toy", cwd=tmp_path, env={"SLURM_JOB_ID": "7; true"}, status=2)
    assert "SLURM_JOB_ID: '7; true' is not a 32-bit number" in result.stderr


def test_outside_a_job_the_plugin_does_nothing(tmp_path):
    run = fit(tmp_path, "--plugin", "slurm", "--stop-at-step", 1, "toy", status=75)
    assert "slurm:" not in run.stderr
