"""Searches and trainables on a real Ray, which must keep to loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BUILD, Run, environment, fit, wait_until
from manual import Shell, save_files, used_by
from searches import (
    PATIENCE,
    RATES,
    RAY_HELPERS,
    TOY,
    Gate,
    environment_of,
    files_with,
    local_ray,
    parent_of,
    processes_naming,
    search,
    searching,
)

pytestmark = pytest.mark.slow

ON_RAY = ("--backend", "ray")
JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "RANK": "3", "WORLD_SIZE": "4"}
LOOPBACK = ("0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000")


@pytest.fixture
def env(tmp_path):
    with local_ray(tmp_path) as variables:
        yield JOB | variables


def listening_addresses(pids):
    sockets = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            sockets |= {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (file.read_text() for file in Path("/proc/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


@contextlib.contextmanager
def own_tuner(env, folder, case, *arguments):
    line = [sys.executable, RAY_HELPERS / "own_tuner.py", case, folder, *arguments]
    with subprocess.Popen(line, env=environment(**env), stdin=subprocess.PIPE) as process:
        try:
            yield process
            process.communicate(timeout=PATIENCE)
            assert process.returncode == 0
        finally:
            process.kill()


def tuned(env, folder, *arguments):
    with own_tuner(env, folder, *arguments):
        pass
    return json.loads((folder / "result.json").read_text())


def test_a_search_on_ray_is_the_search_on_optuna_through_a_lost_worker_and_a_stop(tmp_path, env):
    options = ("--trials", 4, "--cpus-per-trial", 1, "--keep", 1, "--seed", 1)
    plain = search(tmp_path / "plain", RATES, options)
    assert {"finished", "pruned"} == set(plain.states)

    gate = Gate(tmp_path, step=5)
    directory = tmp_path / "my sé?arch #1"
    url = f"sqlite:///file:{tmp_path}/own.db?uri=true&password=hunter2"
    options = (*options, *ON_RAY, "--storage", url)
    secret = ("--plugin", "host_fault", "--host_fault.token", "swordfish")
    arguments = (*TOY, *gate.arguments, *secret)
    with searching(directory, RATES, options, arguments, env) as driver:
        driver.wait_until(lambda: gate.pid(0))
        worker = parent_of(parent_of(gate.pid(0)))
        assert not JOB.keys() & environment_of(gate.pid(0)).keys()
        rays = [worker, driver.process.pid, *processes_naming(env["RAY_TMPDIR"])]
        assert set() < listening_addresses(rays) <= set(LOOPBACK)
        os.kill(worker, signal.SIGKILL)
        gate.open(0)

        driver.wait_until(lambda: gate.pid(1))
        assert files_with("hunter2", tmp_path) + files_with("swordfish", tmp_path) == []
        driver.process.terminate()
        driver.wait_until(lambda: "trial 1 stopped" in driver.log.read_text())
        gate.open()
        stopped = driver.finish(75)
    assert "trial 0 will resume: its Ray worker was lost" in stopped.stderr
    assert processes_naming(directory) == []

    result = search(directory, RATES, options, arguments, env=env)
    assert result.trials == plain.trials
    for number in range(4):
        assert result.run(number).weights_hash == plain.run(number).weights_hash
        assert result.run(number).checkpoints == plain.run(number).checkpoints
    for text in ("hunter2", "swordfish"):
        assert files_with(text, Path(env["RAY_TMPDIR"])) + files_with(text, tmp_path) == []


def test_a_search_joins_a_cluster_and_runs_trials_of_two_ranks(tmp_path, env):
    file = tmp_path / "address"
    with own_tuner(env, tmp_path, "cluster"):
        wait_until(lambda: file.exists() and file.read_text(), PATIENCE)
        options = ("--trials", 1, *ON_RAY, "--ray-address", file.read_text().strip())
        # Keeps the joining driver on loopback too.
        env = env | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        result = search(tmp_path / "s", RATES, options, (*TOY, "--devices", 2), env=env)
    assert result.states == ["finished"]
    assert (result.run(0).directory / "logs" / "rank-1.log").exists()


def test_workers_that_cannot_start_dshost_end_the_search_and_cost_no_trial(tmp_path, env):
    gate = Gate(tmp_path, step=5)
    program = tmp_path / "dshost"
    program.symlink_to(BUILD / "bin" / "dshost")
    options, arguments = ("--trials", 2, *ON_RAY), (program, *TOY, *gate.arguments)
    with searching(tmp_path / "s", RATES, options, arguments, env) as driver:
        driver.wait_until(lambda: gate.pid(0))
        program.unlink()
        gate.open()
        result = driver.finish(1)
    assert f"No such file or directory: '{program}'" in result.stderr
    assert result.states == ["finished", "stopped"]


def test_a_trainable_reports_each_validation_with_its_checkpoint(tmp_path, env):
    result = tuned(env, tmp_path, "ranks")
    whole = Run(tmp_path / "runs" / result["whole"]["id"])
    assert result["whole"]["losses"] == pytest.approx(whole.series("val/loss"))
    manifests = [Path(folder, "manifest.json") for folder in result["whole"]["checkpoints"]]
    saved = [json.loads(file.read_text()) for file in manifests]
    assert [(each["step"], each["world_size"]) for each in saved] == [(10, 2), (20, 2), (30, 2)]
    assert 0.01 <= whole.config["optim.lr"] <= 0.02

    assert result["stopped"]["steps"] == [10, 20]
    assert "'--optim.lrr' is unknown" in result["error"]


def test_a_trial_ends_with_its_worker_and_is_restored_exactly(tmp_path, env):
    gate = Gate(tmp_path, step=25)
    with own_tuner(env, tmp_path, "recovery"):
        wait_until(lambda: any(file.read_text() for file in gate.folder.glob("*.pid")), PATIENCE)
        (file,) = gate.folder.glob("*.pid")
        os.kill(parent_of(parent_of(int(file.read_text()))), signal.SIGKILL)
        gate.open()
    result = json.loads((tmp_path / "result.json").read_text())
    run = Run(tmp_path / "runs" / result["id"])
    assert result["steps"] == [10, 20, 30]
    assert "resuming from" in (run.directory / "logs" / "rank-0.log").read_text()
    assert run.weights_hash == fit(tmp_path / "unbroken", *TOY).weights_hash


@pytest.mark.parametrize("restore", ["everything", "weights"])
def test_population_based_training_hands_a_checkpoint_to_another_trial(tmp_path, env, restore):
    poor, good = tuned(env, tmp_path, "population", restore)
    donor = good["checkpoints"][0]
    start = (
        ("--resume", donor, "--allow-changes")
        if restore == "everything"
        else ("--init-from", donor)
    )
    twin = fit(tmp_path / "twin", *TOY, *start, "--optim.lr", 0.005)
    assert good["steps"] == [10, 20]  # it was only paused
    assert poor["steps"] == ([10, 20] if restore == "everything" else [10, 10])
    assert poor["losses"][1] == pytest.approx(twin.series("val/loss")[0], rel=1e-12)


def test_the_guides_own_tuner_finds_a_rate(tmp_path, env):
    save_files("docs/guides/search.md", tmp_path)
    [command] = used_by(__file__, "docs/guides/search.md")
    variables = {name: value for name, value in env.items() if name not in {"PATH", *JOB}}
    printed = Shell(tmp_path, HOME=str(tmp_path), **variables).run(command)
    assert "{'optim.lr': 0." in printed
