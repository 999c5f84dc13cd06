"""--ckpt.mirror, to folders and to a real rclone remote."""

import json
import os
import random
import select
import shutil
import signal
import subprocess
import time

import pytest

from harness import Run, dshost, fingerprint, fit, wait_until
from mirrors import SCORED, contents, mirrored_steps, stop_at, train
from processes import finish, launched, logged_step, run_until, send
from services import HERMETIC, Server, files_holding, reserved_port, silent_port

ENDLESS = ["toy", "--plugin", "ckpt", "--max-epochs", 100000, "--log-every", 1]
PASSWORD = "correct-horse-battery"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fingerprint(fit(tmp_path_factory.mktemp("unbroken"), *SCORED))


@pytest.fixture
def remote(tmp_path):
    """The remote `store:`, which rclone serves from a folder behind a password."""
    root = tmp_path / "served"
    root.mkdir()
    obscured = subprocess.check_output(["rclone", "obscure", PASSWORD], text=True).strip()
    with reserved_port() as port:
        serve = ["rclone", "serve", "webdav", root, "--addr", f"127.0.0.1:{port}"]
        login = ["--user", "me", "--pass", PASSWORD]
        server = Server(port, serve + login, tmp_path / "rclone.log")
        server.root, server.obscured = root, obscured
        settings = {"TYPE": "webdav", "URL": server.url, "USER": "me", "PASS": obscured}
        server.env = {f"RCLONE_CONFIG_STORE_{name}": value for name, value in settings.items()}
        yield server
        server.kill()


def test_a_deleted_run_resumes_bit_for_bit_from_a_folder(tmp_path, unbroken):
    directory, mirror = tmp_path / "run", tmp_path / "café, 'mirror' *"
    stopped = stop_at(27, directory, mirror.name, cwd=tmp_path)
    assert "does not exist yet, so the run starts from step 0" in stopped.stderr
    assert stopped.config["ckpt.mirror"] == str(mirror)
    assert mirrored_steps(mirror) == stopped.checkpoints == [10, 20, 27]
    shutil.rmtree(directory)

    resumed = train(directory, mirror)
    assert "step-00000027" in resumed.stderr
    assert fingerprint(resumed) == unbroken
    assert mirrored_steps(mirror) == resumed.checkpoints == [10, 30, 40]
    (folder,) = mirror.iterdir()
    assert len(list(folder.glob("catalog-*"))) == len(list(folder.glob("records-*"))) == 1
    dshost("ckpt", "verify", folder)


def test_a_deleted_run_of_two_ranks_resumes_from_an_rclone_remote(tmp_path, remote):
    remote.start()
    directory, mirror = tmp_path / "run", "store:-x $(touch pwned); [é]*"
    options = {"env": remote.env, "cwd": tmp_path}
    stopped = stop_at(27, directory, mirror, "--devices", 2, "--batch-size", 4, **options)
    served = remote.root / mirror.removeprefix("store:")
    assert mirrored_steps(served) == [10, 20, 27]
    shutil.rmtree(directory)

    resumed = train(directory, mirror, "--devices", 2, "--batch-size", 4, **options)
    assert "step-00000027" in resumed.stderr
    whole = fit(tmp_path / "whole", *SCORED, "--devices", 2, "--batch-size", 4)
    assert fingerprint(resumed) == fingerprint(whole)
    assert mirrored_steps(served) == [10, 30, 40]
    assert not (tmp_path / "pwned").exists()
    for secret in PASSWORD, remote.obscured:
        assert files_holding(secret, directory, served) == []
        assert secret not in stopped.stderr + resumed.stderr


def test_media_comes_back_with_the_run(tmp_path):
    directory, mirror = tmp_path / "run", tmp_path / "mirror"
    stop_at(12, directory, mirror, "--plugin", "gallery")
    before = contents(directory / "media"), (directory / "metrics.csv").read_bytes()
    assert len(before[0]) == 13
    shutil.rmtree(directory)
    stop_at(12, directory, mirror, "--plugin", "gallery")
    assert (contents(directory / "media"), (directory / "metrics.csv").read_bytes()) == before


def test_what_rclone_says_of_a_remote_holds_no_secret(tmp_path):
    with reserved_port() as port:
        url = f"http://me:{PASSWORD}@127.0.0.1:{port}/?key={PASSWORD}"
        run = train(tmp_path, ":webdav:", env={"RCLONE_WEBDAV_URL": url}, status=1)
    assert "refused" in run.stderr
    assert PASSWORD not in run.stderr
    assert files_holding(PASSWORD, tmp_path) == []


def test_a_finished_run_comes_back_finished_under_another_name(tmp_path, unbroken):
    weights = (train(tmp_path / "a", tmp_path / "m").directory / "model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "a")
    again = train(tmp_path / "b", tmp_path / "m")
    assert "already finished" in again.stderr
    assert fingerprint(again) == unbroken
    assert (tmp_path / "b" / "model.safetensors").read_bytes() == weights


def test_a_finished_run_that_was_cleared_to_save_space_costs_the_mirror_nothing(tmp_path):
    directory, mirror = tmp_path / "run", tmp_path / "mirror"
    weights = train(directory, mirror).directory / "model.safetensors"
    final = weights.read_bytes()
    weights.unlink()
    shutil.rmtree(directory / "checkpoints")
    assert "already finished" in train(directory, mirror).stderr
    shutil.rmtree(directory)
    assert train(directory, mirror).checkpoints == [10, 30, 40]
    assert weights.read_bytes() == final


def test_a_longer_run_does_not_go_on_from_a_deleted_short_one(tmp_path, unbroken):
    shutil.rmtree(train(tmp_path / "short", tmp_path / "mirror", "--max-epochs", 1).directory)
    longer = train(tmp_path / "long", tmp_path / "mirror")
    assert "restoring" not in longer.stderr
    assert fingerprint(longer) == unbroken


def test_an_unreachable_mirror_does_not_restart_a_run_and_is_caught_up_later(tmp_path, remote):
    directory = tmp_path / "run"
    refused = train(directory, "store:runs", env=remote.env, status=1)
    assert "cannot be read" in refused.stderr
    assert "--resume never" in refused.stderr
    assert not (directory / "config.json").exists()

    alone = train(directory, "store:runs", "--resume", "never", env=remote.env)
    assert "not up to date" in alone.stderr
    remote.start()
    assert "is up to date" in train(directory, "store:runs", env=remote.env).stderr
    assert mirrored_steps(remote.root / "runs") == alone.checkpoints


def test_a_mirror_that_comes_back_is_caught_up_while_the_run_goes_on(tmp_path):
    directory, blocker = tmp_path / "run", tmp_path / "disk"
    blocker.write_text("not a folder yet")
    mirror = blocker / "mirror"
    log = directory / "logs" / "rank-0.log"
    options = ["--run-dir", directory, "--ckpt.mirror", mirror, "--resume", "never"]
    with launched(*ENDLESS, *options) as launcher:
        run_until(launcher, lambda: log.exists() and "falling behind" in log.read_text())
        blocker.unlink()
        run_until(launcher, lambda: list(mirror.glob("*/checkpoints/*/manifest.json")))
        send(launcher, launcher.pid, signal.SIGTERM)
        assert finish(launcher, 75).count("falling behind") == 1
    assert mirrored_steps(mirror) == Run(directory).checkpoints


def test_a_silent_remote_holds_up_no_rank_past_the_limit(tmp_path):
    with silent_port() as listener:
        mirror = f":webdav,url='http://127.0.0.1:{listener.getsockname()[1]}':"
        options = ["--resume", "never", "--ckpt.mirror-wait", 1]
        run = train(tmp_path, mirror, *options, "--devices", 2, "--batch-size", 4)
    assert run.summary["step"] == 40
    assert "time to wait for it ran out" in run.stderr


def test_rclone_dies_with_a_killed_run(tmp_path):
    with silent_port() as listener:
        mirror = f":webdav,url='http://127.0.0.1:{listener.getsockname()[1]}':"
        options = ["--run-dir", tmp_path, "--ckpt.mirror", mirror, "--resume", "never"]
        with launched(*ENDLESS, *options, **HERMETIC) as launcher:
            listener.settimeout(120)
            connection, _ = listener.accept()
            launcher.kill()
        with connection:
            connection.settimeout(45)  # alive, rclone would wait a minute
            while connection.recv(4096):
                pass
        assert select.select([listener], [], [], 0)[0] == []


def test_runs_that_share_a_mirror_neither_overwrite_nor_adopt_each_other(tmp_path):
    mirror = tmp_path / "mirror"
    first = stop_at(22, tmp_path / "a" / "run", mirror)
    before = contents(mirror)
    # The same settings while the first still has its directory, and others once it has not.
    assert "resuming" not in stop_at(3, tmp_path / "b" / "run", mirror).stderr
    shutil.copytree(first.directory, tmp_path / "copy", symlinks=True)
    stop_at(27, tmp_path / "copy", mirror)
    shutil.rmtree(first.directory)
    assert "resuming" not in stop_at(3, tmp_path / "c" / "run", mirror, "--seed", 7).stderr
    assert len(list(mirror.iterdir())) == 4
    assert before.items() <= contents(mirror).items()
    assert "step-00000022" in stop_at(23, first.directory, mirror).stderr


def test_other_settings_in_a_lost_runs_directory_need_a_decision(tmp_path):
    directory, mirror = tmp_path / "run", tmp_path / "mirror"
    stop_at(22, directory, mirror)
    shutil.rmtree(directory)
    (name,) = (folder.name for folder in mirror.iterdir())
    refused = train(directory, mirror, "--optim.lr", 0.5, status=2)
    assert f"{name}: {directory}" in refused.stderr
    assert "at step 22, with another optim.lr" in refused.stderr
    assert Run(directory).checkpoints == []
    chosen = train(
        directory, mirror, "--optim.lr", 0.5, "--ckpt.mirror-run", name, "--allow-changes"
    )
    assert "step-00000022" in chosen.stderr


def test_a_job_that_returns_to_a_node_takes_up_the_progress_made_elsewhere(tmp_path, unbroken):
    directory, mirror = tmp_path / "run", tmp_path / "mirror"
    stop_at(12, directory, mirror)
    directory.rename(tmp_path / "first node")
    stop_at(27, directory, mirror)
    shutil.rmtree(directory)
    (tmp_path / "first node").rename(directory)
    resumed = train(directory, mirror)
    assert "step-00000027" in resumed.stderr
    assert fingerprint(resumed) == unbroken
    assert (directory / "set-aside" / "checkpoints" / "step-00000012").is_dir()


def test_a_requeued_job_resumes_though_its_script_says_never(tmp_path):
    directory, mirror = tmp_path / "run", tmp_path / "mirror"

    def attempt(restarted, step):
        env = {"TEST_CLUSTER_COUNT": "1", "TEST_CLUSTER_JOB": "7"}
        env["TEST_CLUSTER_RESTARTED"] = str(restarted)
        return stop_at(step, directory, mirror, "--resume", "never", env=env).stderr

    attempt(0, 4)
    shutil.rmtree(directory)
    assert "step-00000004" in attempt(1, 6)
    assert "step-00000006" in attempt(1, 8)


def test_a_run_that_goes_back_takes_the_mirror_with_it(tmp_path):
    directory, mirror = tmp_path / "run", tmp_path / "mirror"
    stop_at(27, directory, mirror)
    shutil.rmtree(directory)
    stop_at(12, directory, mirror, "--resume", "best")
    assert mirrored_steps(mirror) == [10, 12]


def test_a_checkpoint_that_the_mirror_has_lost_part_of_is_never_used(tmp_path, unbroken):
    directory, mirror = tmp_path / "run", tmp_path / "mirror"
    stop_at(27, directory, mirror)
    shutil.rmtree(directory)
    whole = contents(mirror)
    for path in mirror.glob("*/checkpoints/*/optimizer.safetensors"):
        os.truncate(path, 100)
    assert "every checkpoint" in train(directory, mirror, status=1).stderr

    for path, data in whole.items():
        if "step-00000027" not in path.parts:
            path.write_bytes(data)
    resumed = train(directory, mirror)
    assert "skipping checkpoints/step-00000027" in resumed.stderr
    assert fingerprint(resumed) == unbroken


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_kills_and_lost_directories_at_random_moments_change_nothing(tmp_path, seed):
    choice = random.Random(seed)
    directory, mirror = tmp_path / "run", tmp_path / "mirror"
    options = [*ENDLESS, "--ckpt.every", 1, "--ckpt.keep", 1, "--max-steps", 80]

    def mirrored():
        return list(mirror.glob("*/checkpoints/*/manifest.json"))

    for step in sorted(choice.sample(range(10, 60), 3)):
        with launched(*options, "--run-dir", directory, "--ckpt.mirror", mirror) as launcher:
            run_until(launcher, lambda: logged_step(directory) >= step and mirrored())  # noqa: B023
            time.sleep(choice.uniform(0, 0.02))
            send(launcher, -launcher.pid)
            assert "skipping" not in finish(launcher, 0, -signal.SIGKILL)
        wait_until(lambda: shutil.rmtree(directory, ignore_errors=True) or not directory.exists())
    resumed = fit(directory, *options, "--ckpt.mirror", mirror)
    assert "restoring" in resumed.stderr
    assert fingerprint(resumed) == fingerprint(fit(tmp_path / "whole", *options))


@pytest.mark.parametrize("in_file", [False, True])
def test_a_secret_in_the_address_is_refused_and_not_repeated(tmp_path, in_file):
    address = f":s3,provider=Other,secret_access_key={PASSWORD}:bucket"
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"ckpt.mirror": address}))
    given = ["--config", config] if in_file else ["--ckpt.mirror", address]
    refused = fit(tmp_path / "run", *SCORED, *given, status=2)
    assert "rclone config" in refused.stderr
    assert PASSWORD not in refused.stderr
    assert not (tmp_path / "run").exists()


def test_a_mirror_inside_the_run_directory_is_refused(tmp_path):
    assert "would be lost with it" in train(tmp_path, tmp_path / "mirror", status=2).stderr
