"""A job on real SLURM loses a node or a rank, and goes on."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import ROOT, fit
from manual import used_by
from slurm_cluster import TRAINING, assert_same, text_of, wait_for

pytest_plugins = ["slurm_cluster"]

SANDBOX_SETTINGS = {"SANDBOX_NODES": "3"}
[SCRIPT] = used_by(__file__, "docs/guides/failed-run.md")
INVARIANT = ["--invariant", "--global-batch-size=48"]
LAST_NODE = "127.0.0.3"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("alone"), *TRAINING, "--max-steps=400", *INVARIANT, "toy")


def sizes(cluster):
    """The number of ranks in each start."""
    log = text_of(cluster.run.directory / "logs/rank-0.log")
    return list(map(int, re.findall(r"as rank 0 of (\d+)", log)))


def submit(cluster, *extra):
    job = cluster.submit_script(SCRIPT, extra=[*INVARIANT, "--ckpt.every=2", *extra])
    wait_for(lambda: cluster.run.checkpoints)
    return job


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def lose_last_node(cluster):
    """Its daemons die with its task, so nothing tells SLURM. The test only spares it the wait."""
    rank = cluster.pid_of_rank(2)
    launcher = parent_of(rank)
    slurmd = int((cluster.sandbox / "pids/slurmd-3").read_text().split()[0])
    for pid in (slurmd, parent_of(launcher), launcher, rank):
        os.kill(pid, signal.SIGKILL)
    cluster.call("scontrol", "update", f"NodeName={LAST_NODE}", "State=DOWN", "Reason=lost")


def repair_last_node(cluster):
    cluster.call(ROOT / "tests/slurm/sandbox", "revive", cluster.sandbox)
    wait_for(lambda: cluster.call("sinfo", "-h", "-n", LAST_NODE, "-o", "%T") == "idle")


def test_a_job_of_three_nodes_loses_one_and_finishes_on_two(cluster, alone):
    job = submit(cluster, "--resume=never")
    cluster.set_pause(0)
    lose_last_node(cluster)
    assert cluster.wait_for_stop(job) == "COMPLETED"
    repair_last_node(cluster)

    assert (sizes(cluster), cluster.restarts(job)) == ([3, 2], 0)
    assert "resuming from" in cluster.output
    assert "no effect" not in cluster.output
    assert_same(cluster.run, alone)
    assert not list(cluster.folder.glob(".dshost-srun*"))


@pytest.mark.slow
def test_a_job_that_has_shrunk_grows_again_at_its_requeue(cluster, alone):
    job = submit(cluster)
    lose_last_node(cluster)
    wait_for(lambda: "resuming from" in cluster.output)
    repair_last_node(cluster)
    cluster.call("scancel", "--signal=USR1", job)
    cluster.finish(job)
    assert sizes(cluster) == [3, 2, 3]
    assert_same(cluster.run, alone)


@pytest.mark.slow
def test_restarts_are_counted(cluster):
    failing = ["--plugin=host_fault", "--host_fault.how=fail", "--host_fault.rank=1"]
    job = submit(cluster, *failing, "--max-restarts=2")
    assert cluster.wait_for_stop(job) == "FAILED"
    assert sizes(cluster) == [3, 3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [["--signal=TERM"], []], ids=["stopped", "cancelled"])
def test_a_job_that_is_told_to_end_is_not_started_again(cluster, stop):
    job = submit(cluster)
    cluster.call("scancel", *stop, job)
    assert cluster.wait_for_stop(job) in ("FAILED", "CANCELLED")
    cluster.assert_saved()
    assert sizes(cluster) == [3]
