"""How the tasks of a SLURM job become ranks."""

import shlex
import socket

import pytest

from harness import TEST_PLUGINS
from slurm_cluster import SANDBOX, assert_same

pytest_plugins = ["slurm_cluster"]

HETEROGENEOUS = """#!/bin/bash
#SBATCH --nodelist=127.0.0.2 --ntasks=2 --time=10
#SBATCH hetjob
#SBATCH --nodelist=127.0.0.1 --ntasks=1 --time=10
{srun} --kill-on-bad-exit --het-group=0,1 dshost "$@"
"""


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


def test_a_forgotten_srun_is_explained_and_waits_for_nobody(cluster, unbroken):
    cluster.set_pause(0)
    job = cluster.submit("-N2 -n2 --time=10", "--slurm.margin", "1h", start="")
    assert cluster.wait_for_stop(job) == "COMPLETED"
    assert "has 2 nodes, but dshost was started without srun" in cluster.output
    assert "is not shorter than the job's time limit of 600 s; using 120 s" in cluster.output
    assert_same(cluster.run, unbroken(1))


def test_the_meeting_place_can_be_chosen(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        # Task 1 fails before it could connect, so that only task 0 meets the port.
        start = "srun bash -c '[[ $SLURM_PROCID == 0 ]] && exec \"$@\"' -"
        job = cluster.submit("-N2", "--slurm.host", "localhost", "--slurm.port", port, start=start)
        assert cluster.wait_for_stop(job) == "FAILED"
    assert f"port {port}: Address already in use" in cluster.output


def test_a_heterogeneous_job_may_name_its_nodes_in_any_order(cluster, unbroken):
    cluster.set_pause(0)
    cluster.steps = 10
    job = cluster.submit_script(HETEROGENEOUS.format(srun="srun"))
    assert cluster.wait_for_stop(job) == "COMPLETED"
    assert "requeue is on" in cluster.output
    assert_same(cluster.run, unbroken(3, cluster.steps))


@pytest.mark.slow
@pytest.mark.parametrize("srun", ["srun", "dshost-srun"])
def test_a_heterogeneous_job_is_requeued(cluster, srun):
    job = cluster.submit_script(HETEROGENEOUS.format(srun=srun), extra=["--slurm.margin", 595])
    assert cluster.wait_for_stop(job) == "PENDING"
    cluster.assert_saved()


def type_into_a_terminal(cluster, line):
    """Into the shell of `srun --pty` with two tasks, of which the second has no terminal."""
    shell = ["bash", "--norc", "-ic", f"[[ $SLURM_PROCID != 0 ]] || {line}; true"]
    srun = shlex.join([str(SANDBOX), "exec", str(cluster.sandbox), "srun", "-n2", "--pty", *shell])
    cluster.set_pause(0)
    return cluster.call("script", "-qec", srun, "/dev/null", PATH=cluster.job_path)


def test_what_is_typed_into_a_task_waits_for_nobody(cluster, unbroken):
    cluster.steps = 10
    output = type_into_a_terminal(cluster, shlex.join(["dshost", *cluster.arguments()]))
    assert "has 2 tasks, but dshost was started without srun" in output
    assert_same(cluster.run, unbroken(1, cluster.steps))


@pytest.mark.parametrize(("start", "ranks"), [("srun apptainer exec a.sif", 2), ("", 1)])
def test_a_job_submitted_from_a_terminal_task_has_its_own_tasks(cluster, unbroken, start, ranks):
    cluster.steps = 10
    line = f"{start} dshost {shlex.join(cluster.arguments())}"
    sbatch = ["sbatch", "--parsable", "--output=out", "-n2", "--wrap", line]
    type_into_a_terminal(cluster, f"{shlex.join(sbatch)} > child-id")
    assert cluster.wait_for_stop((cluster.folder / "child-id").read_text().strip()) == "COMPLETED"
    assert_same(cluster.run, unbroken(ranks, cluster.steps))


@pytest.mark.parametrize(
    ("options", "visible"), [("-N1 -n2 --gpus-per-task=2", 2), ("-N1 -n1 --gpus-per-node=4", 4)]
)
def test_a_task_starts_a_rank_for_each_of_its_gpus(cluster, options, visible):
    """The driver is a stand-in, so each rank fails once it has introduced itself."""
    driver = f"env LD_LIBRARY_PATH={TEST_PLUGINS / 'mock-driver'} TEST_GPUS={visible}"
    job = cluster.submit(options, "--accelerator=cuda", start=f"srun {driver}")
    assert cluster.wait_for_stop(job) == "FAILED"
    assert "as rank 0 of 4" in (cluster.run.directory / "logs/rank-0.log").read_text()
