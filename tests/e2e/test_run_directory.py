"""A run keeps to the directory that it locked, on any file system."""

import json
import re
import shutil
import subprocess

import pytest

from file_systems import without
from harness import PLUGINS, Run, command, dshost, environment, fit
from processes import held_at

JOB = ["toy", "--plugin=tensorboard", "--log-every=5"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("unbroken"), *JOB)


def files_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_follows_its_directory_and_spares_the_one_in_its_place(tmp_path, ranks):
    job = [*JOB, "--devices", ranks, "--ckpt.every=7", "--ckpt.mirror", tmp_path / "mirror"]
    with held_at(12, tmp_path / "run", *job) as release:
        (tmp_path / "run").rename(tmp_path / "moved")
        other = files_in(fit(tmp_path / "run", *JOB, "--seed=1", "--max-steps=3").directory)
        release()
    assert files_in(tmp_path / "run") == other
    moved, reference = Run(tmp_path / "moved"), fit(tmp_path / "reference", *job[:-2])
    assert (moved.weights_hash, moved.history()) == (reference.weights_hash, reference.history())
    assert moved.checkpoints == reference.checkpoints


def test_a_run_whose_directory_is_deleted_fails_and_spares_the_next(tmp_path):
    with held_at(12, tmp_path / "run", *JOB) as release:
        shutil.rmtree(tmp_path / "run")
        other = files_in(fit(tmp_path / "run", *JOB, "--seed=1", "--max-steps=3").directory)
        stderr = release(status=1)
    assert str(tmp_path / "run") in stderr
    assert "/proc/self" not in stderr
    assert files_in(tmp_path / "run") == other


def test_a_second_start_is_refused_where_there_are_no_locks(tmp_path, unbroken):
    env = without("locks", tmp_path)
    with held_at(12, tmp_path / "run", *JOB, **env) as release:
        assert "is in use by pid" in fit(tmp_path / "run", *JOB, status=2, env=env).stderr
        release()
    assert Run(tmp_path / "run").history() == unbroken.history()


def test_a_killed_run_does_not_keep_its_directory_where_there_are_no_locks(tmp_path, unbroken):
    env = without("locks", tmp_path)
    with held_at(50, tmp_path / "run", *JOB, **env):
        pass
    assert fit(tmp_path / "run", *JOB, env=env).weights_hash == unbroken.weights_hash


def test_a_run_needs_no_symbolic_links(tmp_path, unbroken):
    env, run = without("symbolic links", tmp_path), tmp_path / "run"
    job = [*JOB, "--ckpt.mirror", tmp_path / "mirror"]
    fit(run, *job, "--stop-at-step=50", status=75, env=env)
    assert (run / "checkpoints/last").read_text() == "step-00000050\n"
    shutil.rmtree(run)
    assert fit(run, *job, env=env).weights_hash == unbroken.weights_hash
    best = (unbroken.directory / "checkpoints/best").resolve().name
    assert best in dshost("test", "toy", "--run-dir", run, "--resume=best", env=env).stderr
    dshost("ckpt", "verify", run / "checkpoints/best")


def test_commands_read_checkpoints_beside_a_live_run(tmp_path):
    job = ["toy", "--ckpt.every=1", "--ckpt.keep=1", "--ckpt.top-k=0", "--max-epochs=100000"]
    line = command("--run-dir", tmp_path / "run", "--threads=1", *job)
    fit(tmp_path / "run", *job, "--stop-at-step=1", status=75)
    with subprocess.Popen(line, env=environment(), stderr=subprocess.DEVNULL) as live:
        try:
            dshost("test", "toy", "--run-dir", tmp_path / "run")
            for number in range(40):
                dshost("ckpt", "verify", tmp_path / "run")
                dshost("ckpt", "export", tmp_path / "run", tmp_path / f"{number}.safetensors")
            assert live.poll() is None
        finally:
            live.kill()


def job_variables(restarts):
    return {"TEST_CLUSTER_COUNT": "1", "TEST_CLUSTER_JOB": "7", "TEST_CLUSTER_RESTARTED": restarts}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (job_variables("0"), job_variables("1")),
        ({"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "7"},) * 2,
    ],
    ids=["scheduler", "torchrun"],
)
def test_a_restart_keeps_its_settings_though_the_config_file_was_edited(
    tmp_path, unbroken, first, second
):
    config, job = tmp_path / "job.yaml", [*JOB, "--threads=1", "--config=job.yaml"]
    config.write_text("optim.lr: 0.01\nstop-at-step: 9\n")
    dshost(*job, status=75, cwd=tmp_path, env=first)
    config.write_text("optim.lr: 0.5\n")
    assert "settings that it recorded" in dshost(*job, cwd=tmp_path, env=second).stderr
    (directory,) = (tmp_path / "runs/toy").iterdir()
    assert Run(directory).weights_hash == unbroken.weights_hash


def test_a_config_file_that_made_a_run_fail_can_be_corrected(tmp_path):
    env = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "7"}
    for samples, status in [(0, 1), (16, 0)]:
        (tmp_path / "job.yaml").write_text(f"model.samples: {samples}\n")
        dshost("toy", "--config=job.yaml", status=status, cwd=tmp_path, env=env)


def test_a_requeued_job_finds_the_run_that_a_release_with_fewer_settings_began(tmp_path):
    dshost("toy", "--stop-at-step=9", status=75, cwd=tmp_path, env=job_variables("0"))
    (directory,) = (tmp_path / "runs/toy").iterdir()
    older = Run(directory.rename(directory.with_name("7-00000000")))
    (older.directory / ".command").unlink()
    settings = {name: value for name, value in older.config.items() if name != "model.carry"}
    (older.directory / "config.json").write_text(json.dumps(settings))

    other = dshost("toy", "--seed=1", cwd=tmp_path, env=job_variables("1"))
    assert f"--config {older.directory}/config.json" in other.stderr
    assert "step-00000009" in dshost("toy", cwd=tmp_path, env=job_variables("1")).stderr
    assert older.summary["status"] == "finished"


def test_an_older_copy_of_a_plugin_still_has_its_files_set_aside(tmp_path):
    plugin = (PLUGINS / "logger.so").read_bytes()
    declaration = re.search(rb'"files": \[.*?\]', plugin)[0]
    (tmp_path / "logger.so").write_bytes(
        plugin.replace(declaration, b'"options": []'.ljust(len(declaration)))
    )
    job = ["toy", "--plugin-dir", tmp_path, "--resume=never"]
    history = fit(tmp_path / "run", *job).history()
    fit(tmp_path / "run", *job, "--max-steps=1")
    assert Run(tmp_path / "run/set-aside/run-1").history() == history


def test_a_jobs_script_may_give_one_command_several_configurations(tmp_path):
    for restarts, rates in [("0", [1]), ("1", [1, 2]), ("2", [1, 2, 3])]:
        for rate in rates:
            (tmp_path / "job.yaml").write_text(f"optim.lr: 0.0{rate}\nmax-time: 0.001\n")
            dshost("toy", "--config=job.yaml", status=75, cwd=tmp_path, env=job_variables(restarts))
    rates = sorted(Run(each).config["optim.lr"] for each in (tmp_path / "runs/toy").iterdir())
    assert rates == [0.01, 0.02, 0.03]
