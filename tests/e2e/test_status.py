"""`dshost status`, on runs in every state."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from harness import BUILD, ROOT, Run, dshost, environment, fit, wait_until
from manual import follow
from processes import finish, held_at, launched, logged_step, run_until
from reports import files_in, report, resume, sign_from_another_node, status

RUN = ["toy", "--max-steps=24", "--val-every=4", "--log-every=2", "--model.dropout=0.1"]
SLOW = ["toy", "--max-steps=5000", "--log-every=1", "--plugin=probe", "--probe.pause=0.05"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("unbroken"), *RUN)


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken.directory, tmp_path / "copy", symlinks=True)


def test_a_finished_run_shows_its_metrics_and_checkpoints_and_is_left_as_it_was(unbroken):
    before = files_in(unbroken.directory)
    found = status(unbroken.directory)
    text = dshost("status", unbroken.directory, env={"LC_ALL": "C.UTF-8"}).stdout
    plain = dshost("status", unbroken.directory, "--plot=val/accuracy", env={"LC_ALL": "C"}).stdout
    dshost("runs", unbroken.directory)
    dshost("compare", unbroken.directory, unbroken.directory)
    assert files_in(unbroken.directory) == before

    assert (found["state"], found["step"], found["resume"]) == ("finished", 24, None)
    assert found["metrics"] == unbroken.summary["metrics"]
    validations = [row for row in unbroken.rows if "val/loss" in row]
    for name, pick in ("val/loss", min), ("val/accuracy", max):
        row = pick(validations, key=lambda row, name=name: row[name])
        assert found["best"][name] == {"step": row["step"], "value": row[name]}
    assert [each["step"] for each in found["checkpoints"]] == unbroken.checkpoints
    [best] = [each["step"] for each in found["checkpoints"] if each["is_best"]]
    assert best == found["best"]["val/loss"]["step"]
    assert any("\u2800" < letter <= "\u28ff" for letter in text)
    assert plain.isascii()
    assert "\nval/accuracy\n" in plain


def test_a_live_run_shows_its_pace_then_its_pause_and_then_the_signal_that_stopped_it(tmp_path):
    with launched("--run-dir", tmp_path, *SLOW) as launcher:
        run_until(launcher, lambda: logged_step(tmp_path))
        wait_until(lambda: time.sleep(0.5) or status(tmp_path)["seconds_left"])
        live = status(tmp_path)
        assert (live["state"], live["planned_steps"], live["resume"]) == ("running", 5000, None)
        assert f"pid {launcher.pid} " in live["reason"]
        assert 0 < live["steps_per_second"] < 1.5 / 0.05
        assert live["seconds_left"] == (5000 - live["step"]) / live["steps_per_second"]

        launcher.send_signal(signal.SIGSTOP)
        wait_until(lambda: "paused" in status(tmp_path)["reason"])
        launcher.send_signal(signal.SIGCONT)
        launcher.terminate()
        finish(launcher, 75)
    stopped = status(tmp_path)
    assert stopped["state"] == "stopped"
    assert "SIGTERM" in stopped["reason"]
    assert stopped["step"] == stopped["resume"]["from_step"] == Run(tmp_path).summary["step"]


def test_a_killed_run_is_dead_at_once_and_the_command_resumes_it_exactly(tmp_path, unbroken):
    directory = tmp_path / "it's a $(run) \x1b[2J\né"
    with held_at(13, directory, *RUN):
        wait_until(lambda: status(directory)["resume"] is None and status(directory)["step"] == 13)
    dead = status(directory)
    assert (dead["state"], dead["step"], dead["planned_steps"]) == ("dead", 13, 24)
    assert "killed" in dead["reason"]
    assert dead["resume"]["from_step"] == Run(directory).checkpoints[-1] < 13
    assert "\x1b" not in dshost("status", directory).stdout + dshost("runs", tmp_path).stdout

    (directory.with_name(f"{directory.name}-gate") / "open").touch()
    assert "resuming from" in resume(directory)
    assert Run(directory).weights_hash == unbroken.weights_hash


def test_a_failed_run_shows_its_error_and_one_that_never_started_does_too(tmp_path):
    fit(
        tmp_path / "failed",
        *RUN,
        "--plugin=probe",
        "--probe.action=throw",
        "--probe.step=7",
        status=1,
    )
    failed = status(tmp_path / "failed")
    assert (failed["state"], failed["step"]) == ("failed", 7)
    assert failed["reason"] == Run(tmp_path / "failed").summary["error"]
    assert failed["metrics"]["train/loss"] == Run(tmp_path / "failed").series("train/loss")[-1]

    refused = fit(tmp_path / "refused", *RUN, "--optim.freeze=nothing", status=2)
    found = status(refused.directory)
    assert found["state"] == "failed"
    assert found["reason"].removeprefix("it could not start: ") in refused.stderr


def test_the_resume_command_outlives_edited_config_files_and_names_no_secret(tmp_path, unbroken):
    config, directory = tmp_path / "a.yaml", tmp_path / "run"
    config.write_text("seed: 0")
    secret = ["--plugin=host_fault", "--host_fault.token=hunter2"]
    fit(directory, *RUN, "--config", config, *secret, "--stop-at-step=6", status=75)
    config.write_text("seed: 1")
    directory = directory.rename(tmp_path / "moved")

    found = status(directory)
    assert found["reason"] == "it reached --stop-at-step"
    assert "--host_fault.token" in found["resume"]["notes"][0]
    files = (path for path in directory.rglob("*") if path.is_file())
    assert not any(b"hunter2" in path.read_bytes() for path in files)
    resume(directory)
    assert Run(directory).weights_hash == unbroken.weights_hash


def test_an_evaluation_has_a_status_of_its_own_and_starts_again_on_the_same_weights(copy):
    step = Run(copy).checkpoints[0]
    weights = copy / f"checkpoints/step-{step:08}"
    dshost("validate", "--config", copy / "config.json", "--resume", weights)
    [evaluation] = status(copy)["evaluations"]
    assert [evaluation[key] for key in ("command", "state", "step")] == [
        "validate",
        "finished",
        step,
    ]

    (copy / "validate/summary.json").unlink()
    assert status(copy / "validate")["state"] == "dead"
    resume(copy / "validate")
    assert Run(copy / "validate").summary["step"] == step < 24


def test_it_takes_no_lock(copy):
    """Whoever tried the run's lock, or a checkpoint's, would wait here or report life."""
    (copy / "summary.json").unlink()
    paths = [copy / ".lock", *copy.glob("checkpoints/step-*"), *copy.glob("checkpoints/step-*/*")]
    held = [os.open(path, os.O_RDONLY) for path in paths]
    for descriptor in held:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    found = status(copy, timeout=60)
    for descriptor in held:
        os.close(descriptor)
    assert (found["state"], found["resume"]["from_step"]) == ("dead", 24)


def test_a_run_on_another_node_is_known_by_its_heartbeat_even_if_the_clocks_disagree(copy):
    (copy / "summary.json").unlink()
    sign_from_another_node(copy)
    assert status(copy)["state"] == "running"

    for skew in (3600, -3600):
        done = threading.Event()

        def beat(skew=skew, done=done):
            while not done.wait(0.1):
                sign_from_another_node(copy, time.monotonic_ns(), age=skew)

        sign_from_another_node(copy, age=skew)
        launcher = threading.Thread(target=beat)
        launcher.start()
        try:
            assert status(copy)["state"] == "running"
        finally:
            done.set()
            launcher.join()

    sign_from_another_node(copy, age=600)
    silent = status(copy)
    assert silent["state"] == "dead"
    assert "pid 1 on node7 has been silent for 10 min" in silent["reason"]


@pytest.mark.parametrize("name", ["single", "sharded", "diverged"])
def test_it_reads_what_release_1_0_wrote(name):
    stored = ROOT / "tests/abi/v1.0/runs" / name
    stopped, finished = status(stored / "stopped"), status(stored / "finished")
    assert (stopped["state"], stopped["resume"]["from_step"]) == ("stopped", 6)
    assert stopped["resume"]["command"].endswith(f"--config {stored}/stopped/config.json")
    assert finished["state"] == "finished"
    assert finished["metrics"] == Run(stored / "finished").summary["metrics"]
    [parting] = report("compare", stored / "stopped", stored / "finished")["partings"]
    assert (parting["step"], parting["last_equal_step"]) == (None, 6)


def test_damage_is_named_and_text_from_files_stays_text(copy):
    (copy / "summary.json").unlink()
    (copy / "checkpoints/last/model.safetensors").write_bytes(b"short")
    with (copy / "metrics.jsonl").open("ab") as history:
        history.write(b"\0" * 100 + b"\n")
        history.write(b'{"step": 25, "epoch": 0, "train/loss": null, "\\u001b]0;\\u009b\xff": 1}\n')
        history.write(b'{"step": 26, "epoch": 0, "train/loss": 0.1')
    found, text = status(copy), dshost("status", copy).stdout
    assert (found["step"], found["metrics"]["train/loss"]) == (25, None)
    assert found["resume"]["from_step"] == Run(copy).checkpoints[-2]
    assert "unusable: model.safetensors has the wrong size" in text
    assert "-x\n" in text
    assert text.replace("\n", "").isprintable()

    (copy / "summary.json").write_text(json.dumps({"status": "failed", "error": "a\x1b[2J\nb"}))
    assert ": a?[2J\n             b\n" in dshost("status", copy).stdout


def test_the_best_validation_is_found_in_a_long_history_and_a_huge_one_is_sampled(copy):
    (copy / "summary.json").unlink()
    with (copy / "metrics.jsonl").open("w") as history:
        for step in range(1, 200_001):
            history.write(f'{{"step": {step}, "epoch": 0, "lr": 0.1, "train/loss": {1 / step}}}\n')
            if step % 1001 == 0:
                history.write(f'{{"step": {step}, "epoch": 0, "val/loss": {abs(step - 77077)}}}\n')
    found = status(copy)
    assert (found["best"]["val/loss"]["step"], found["best_is_sampled"]) == (77077, False)

    with (copy / "metrics.jsonl").open("r+") as history:
        history.seek(1 << 40)  # a hole, which nobody could read through in the time allowed
        history.write('\n{"step": 300000, "epoch": 9, "train/loss": 0.5}\n')
    found = status(copy, timeout=60)
    assert (found["step"], found["metrics"]["train/loss"]) == (300000, 0.5)
    assert found["best_is_sampled"]
    (copy / "metrics.jsonl").unlink()


def test_bad_usage_is_explained(tmp_path, unbroken):
    for arguments, message in [
        (["status"], "one run directory"),
        (["status", tmp_path / "none"], "No such file"),
        (["status", tmp_path], "is not a run directory"),
        (["status", unbroken.directory, "--sort=step"], "has no option '--sort'"),
        (["compare", unbroken.directory], "two or more"),
        (["runs", unbroken.directory, "--state=ded"], "did you mean dead"),
    ]:
        assert message in dshost(*arguments, status=2).stderr
    for name, option in ("status", "--plot=val/los"), ("runs", "--sort=val/los"):
        shown = dshost(name, unbroken.directory, option)
        assert "did you mean val/loss" in shown.stderr
        assert "finished" in shown.stdout


MODULE = """
import lightning as L, torch
from pathlib import Path

class Line(L.LightningModule):
    def __init__(self, rate=0.1, hub_token=""):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(int(Path("width").read_text()), 1)
    def training_step(self, batch, index):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.rate)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 2))

if __name__ == "__main__":
    import sys
    from dshost import Trainer
    L.seed_everything(0)
    Trainer(max_epochs=1, log_every_n_steps=1).fit(Line(float(sys.argv[1]), sys.argv[3]))
"""
PYTHON = {
    "PATH": f"{BUILD / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT / "plugin_api/python"),
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "line.py").write_text(MODULE)
    (tmp_path / "width").write_text("2")
    return tmp_path


def test_a_trainers_run_resumes_by_its_script_whose_secrets_are_not_kept(project):
    script = [sys.executable, "line.py", "0.05", "--hub-token", "hunter2", "s3://me:hunter2@b"]
    variables = environment(**PYTHON, DSHOST_OPTIONS="--stop-at-step 3 --ckpt.keep 7")
    assert subprocess.run(script, cwd=project, env=variables, check=False).returncode == 75
    [listed] = report("runs", "--column=hparams.rate", cwd=project)
    directory = project / listed["path"]
    assert (listed["model"], listed["settings"]) == ("Line", {"hparams.rate": 0.05})
    assert (listed["state"], listed["step"], listed["planned_steps"]) == ("stopped", 3, 8)
    assert "hunter2" not in (directory / "logs/invocation.json").read_text()

    advice = status(directory)["resume"]
    assert "line.py 0.05 --hub-token SECRET s3://SECRET@b" in advice["command"]
    line = advice["command"].replace("SECRET", "hunter2")
    subprocess.run(["bash", "-c", line], cwd="/", env=environment(**PYTHON), check=True)
    assert "resuming from" in (directory / "logs/rank-0.log").read_text()
    assert (status(directory)["state"], Run(directory).config["ckpt.keep"]) == ("finished", 7)


@pytest.mark.slow
def test_a_python_files_run_resumes_in_the_folder_where_it_began(project):
    arguments = ["line.py:Line", "--model.rate=0.05", "--stop-at-step=3"]
    run = fit(project / "run", *arguments, status=75, cwd=project, env=PYTHON)
    assert "resuming from" in resume(run.directory, **PYTHON)
    assert (status(run.directory)["state"], run.summary["step"]) == ("finished", 8)


def test_the_guide_prints_what_it_shows(tmp_path):
    follow("docs/guides/check-on-runs.md", tmp_path, LC_ALL="C.UTF-8")
    assert Run(tmp_path / "runs/slow").summary["status"] == "finished"
