"""What `dshost status` says of a run in a real SLURM job."""

import shutil

from reports import report, status

pytest_plugins = ["slurm_cluster"]


def test_jobs_are_shown_running_cancelled_and_requeued_ahead_of_their_time_limit(cluster, tmp_path):
    slurm = {"SLURM_CONF": cluster.environment["SLURM_CONF"]}

    def ask():
        return status(cluster.run.directory, env=slurm)

    job = cluster.submit("-N2")
    cluster.wait_for_steps()
    live = ask()
    assert (live["state"], live["ranks"]) == ("running", 2)
    assert (live["slurm"]["id"], live["slurm"]["state"]) == (job, "RUNNING")
    assert live["slurm"]["nodes"] == cluster.ask(job, "NodeList")

    cluster.call("scancel", job)
    assert cluster.wait_for_stop(job) == "CANCELLED"
    cancelled = ask()
    assert (cancelled["state"], cancelled["slurm"]["state"]) == ("stopped", "CANCELLED")
    assert "SIGTERM" in cancelled["reason"]

    job = cluster.submit("-N2 --time=60", "--slurm.margin=3599")
    assert cluster.wait_for_stop(job) == "PENDING"
    stopped = ask()
    assert (stopped["state"], stopped["slurm"]["state"]) == ("queued", "PENDING")
    assert stopped["reason"] == "the SLURM job's time limit was near"
    queued, starter = stopped["resume"]["notes"]
    assert "in the queue again" in queued
    assert "srun" in starter

    for name, number in ("a", job), ("b", "987654"), ("c", "987655_3"):
        copy = shutil.copytree(cluster.run.directory, tmp_path / "runs" / name, symlinks=True)
        record = copy / "logs/invocation.json"
        record.write_text(record.read_text().replace(f'"{job}"', f'"{number}"'))
    listed = report("runs", tmp_path / "runs", env=slurm)
    assert [run["state"] for run in listed] == ["queued", "stopped", "stopped"]

    without_squeue = status(cluster.run.directory, env={"PATH": str(cluster.folder)})
    assert (without_squeue["slurm"]["id"], without_squeue["slurm"]["state"]) == (job, None)
