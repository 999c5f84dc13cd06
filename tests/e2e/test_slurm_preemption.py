"""Preemption with a grace time, and containers, in which SLURM's programs are out of reach."""

import os
import shutil
import signal

import pytest

from harness import Run
from slurm_cluster import assert_same, documented_scripts, wait_for

pytest_plugins = ["slurm_cluster"]

CONTAINED = "dshost-srun apptainer exec a.sif"
PREEMPTIBLE = "-N1 --partition=graceful"
either_start = pytest.mark.parametrize("start", ["srun", CONTAINED])

# The user cancels at the last moment: once the run is saved, as the requeue is about to be decided.
CANCELLING_SQUEUE = """#!/bin/bash
trap "" TERM
scancel "$SLURM_JOB_ID"
exec {squeue} "$@"
"""


@pytest.mark.parametrize("script", documented_scripts(), ids=["plain", "container"])
def test_a_preempted_job_comes_back_and_ends_as_if_unbroken(cluster, unbroken, script):
    job = cluster.submit_script(script, "--partition=graceful")
    cluster.wait_for_steps()
    cluster.preempt()
    assert cluster.wait_for_stop(job) == "PENDING"
    cluster.assert_saved()
    cluster.finish(job)

    assert len(cluster.scontrol_calls) == 1
    assert "resuming from" in cluster.output
    assert_same(cluster.run, unbroken(2))
    assert not list(cluster.folder.glob(".dshost-srun*"))


@pytest.mark.slow
@either_start
def test_a_job_that_was_preempted_once_can_still_be_ended_by_a_term(cluster, start):
    job = cluster.submit(PREEMPTIBLE, start=start)
    cluster.wait_for_steps()
    cluster.preempt()
    assert cluster.wait_for_stop(job) == "PENDING"
    cluster.release(job, pause=0.5)
    wait_for(lambda: "resuming from" in cluster.output)
    cluster.call("scancel", "--signal=TERM", job)
    assert cluster.wait_for_stop(job) == "FAILED"
    assert len(cluster.scontrol_calls) == 1


@either_start
def test_scancel_within_the_grace_time_ends_the_job_for_good(cluster, start):
    job = cluster.submit(PREEMPTIBLE, start=start)
    cluster.wait_for_steps()
    cluster.add_program("squeue", CANCELLING_SQUEUE.format(squeue=shutil.which("squeue")))
    cluster.preempt()
    assert cluster.wait_for_stop(job) == "CANCELLED"
    cluster.assert_saved()
    assert cluster.scontrol_calls == []


@pytest.mark.slow
@either_start
def test_preemption_respects_that_requeue_is_turned_off(cluster, start):
    job = cluster.submit(PREEMPTIBLE, "--slurm.requeue=false", start=start)
    cluster.wait_for_steps()
    cluster.preempt()
    assert cluster.wait_for_stop(job) == "FAILED"
    cluster.assert_saved()


def test_preemption_while_the_image_is_fetched_requeues_too(cluster):
    cluster.add_program("apptainer", "#!/bin/sh\necho fetching; exec sleep 1000\n")
    job = cluster.submit(PREEMPTIBLE, start=CONTAINED)
    wait_for(lambda: "fetching" in cluster.output)
    cluster.preempt()
    assert cluster.wait_for_stop(job) == "PENDING"


def test_a_container_stops_ahead_of_the_time_limit_and_is_requeued(cluster):
    job = cluster.submit_script(documented_scripts()[1], "--time=10", extra=["--slurm.margin", 595])
    assert cluster.wait_for_stop(job) == "PENDING"
    cluster.assert_saved()
    assert "the time limit is near" in cluster.output
    assert "warning" not in cluster.output


def test_scancel_ends_a_container_for_good(cluster):
    job = cluster.submit_script(documented_scripts()[1])
    cluster.wait_for_steps()
    cluster.call("scancel", job)
    assert cluster.wait_for_stop(job) == "CANCELLED"
    cluster.assert_saved()
    assert cluster.scontrol_calls == []


@pytest.mark.slow
def test_a_signalled_container_requeues_its_own_array_element_alone(cluster):
    array = cluster.submit("--array=0-1", start=CONTAINED, run_dir=None)
    first, last = f"{array}_0", f"{array}_1"
    for job in (first, last):
        [directory] = wait_for(lambda job=job: list(cluster.folder.glob(f"runs/toy/{job}-*")))
        cluster.wait_for_steps(Run(directory))
    cluster.run = Run(directory)
    os.kill(cluster.pid_of_rank(0), signal.SIGUSR1)
    assert cluster.wait_for_stop(last) == "PENDING"
    assert (cluster.ask(first, "State"), cluster.restarts(first)) == ("RUNNING", 0)


@pytest.mark.parametrize(
    ("extra", "status"),
    [
        (["--stop-at-step", 1], 75),
        (["--slurm.margin", "599.999", "--slurm.idle-requeues", 0], 75),
        (["--probe.action", "throw", "--probe.step", 1], 1),
    ],
)
def test_other_stops_and_failures_do_not_requeue_a_container(cluster, extra, status):
    job = cluster.submit("-N1 --time=10", *extra, start=CONTAINED)
    assert cluster.wait_for_stop(job) == "FAILED"
    assert (cluster.statuses, cluster.scontrol_calls) == ([status], [])
