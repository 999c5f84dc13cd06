"""Kills at any moment and disks that refuse writes lose nothing that was committed."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import Run, command, dshost, environment, fingerprint, fit, wait_until
from processes import aim_at, finish, launched, logged_step, ranks_of, run_until, send

STEPS = 60
KEEP = 2
PERMANENT_EVERY = 16
JOB = [
    *("toy", "--accelerator", "cpu", "--model.dropout", 0.2, "--model.carry", "--batch-size", 8),
    *("--max-steps", STEPS, "--log-every", 1, "--val-every", 5),
    *("--plugin", "ckpt", "--ckpt.every", 2, "--ckpt.keep", KEEP, "--ckpt.top-k", 1),
    *("--ckpt.permanent-start", PERMANENT_EVERY, "--ckpt.permanent-every", PERMANENT_EVERY),
]
MOMENTS = ["start-up", "restore", "step", "save"]
LAST_MOMENTS = ["finish", "export"]
TARGETS = ["launcher", "rank", "group"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """By the number of ranks."""
    return {n: fit(tmp_path_factory.mktemp("unbroken"), *JOB, "--devices", n) for n in (1, 2)}


def listing(run):
    return sorted(str(path.relative_to(run.directory)) for path in run.directory.rglob("*"))


def assert_same_and_tidy(run, unbroken):
    assert fingerprint(run) == fingerprint(unbroken)
    assert listing(run) == listing(unbroken)
    last = "checkpoints/last"
    assert (run.directory / last).readlink() == (unbroken.directory / last).readlink()


def assert_all_verify(run):
    for path in run.directory.glob("checkpoints/step-*"):
        dshost("ckpt", "verify", path)


def wait_for_moment(launcher, run, moment, choice):
    """Moments follow the run's own progress, so that they hold on a slow machine. Returns the
    steps that were seen committed on the way."""
    seen = set(run.checkpoints)
    goal = STEPS if moment == "finish" else max(seen, default=0) + choice.randint(1, 8)
    last_file = choice.choice(["*model.safetensors*", "model.safetensors", "*summary.json*"])
    config = run.directory / "config.json"
    earlier_config = config.exists() and config.stat().st_mtime_ns

    def has_come():
        seen.update(run.checkpoints)
        if moment == "restore":
            return (config.exists() and config.stat().st_mtime_ns) != earlier_config
        if moment == "export":
            return any(run.directory.glob(last_file))
        is_saving = any(run.directory.glob("checkpoints/.*"))
        return logged_step(run.directory) >= goal and (moment != "save" or is_saving)

    if moment == "start-up":
        time.sleep(choice.random() ** 2)
    else:
        run_until(launcher, has_come)
        time.sleep(choice.random() ** 2 * (0.03 if moment == "finish" else 0.004))
    return seen | set(run.checkpoints)


def kill_once(run, ranks, moment, target, choice):
    """Returns whether the kill came before the run's end."""
    newest = max(run.checkpoints, default=0)
    with launched("--run-dir", run.directory, *JOB, "--devices", ranks) as launcher:
        victim = aim_at(launcher, target, choice)
        seen = wait_for_moment(launcher, run, moment, choice)
        send(launcher, victim)
        stderr = finish(launcher, 0, 1, -signal.SIGKILL)
        wait_until(lambda: not ranks_of(launcher))

    assert launcher.returncode != 1 or "was killed by SIGKILL" in stderr, stderr
    assert "warning" not in stderr
    assert "resuming from" not in stderr or f"step-{newest:08}" in stderr
    assert_all_verify(run)
    for pruned in seen - set(run.checkpoints):
        assert pruned % PERMANENT_EVERY != 0
        assert sum(step > pruned for step in run.checkpoints) >= KEEP
    return launcher.returncode != 0


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kills", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_kills_at_random_moments_lose_nothing_and_leave_nothing(tmp_path, unbroken, ranks, kills):
    landed = 0
    for attempt in range(kills):
        choice = random.Random(f"{ranks} {attempt}")
        run = Run(tmp_path / str(attempt))
        for moment in [*choice.sample(MOMENTS, len(MOMENTS)), *LAST_MOMENTS]:
            target = choice.choice(TARGETS)
            print(f"run {attempt}: killing the {target} in the {moment}")
            landed += kill_once(run, ranks, moment, target, choice)
        assert_same_and_tidy(fit(run.directory, *JOB, "--devices", ranks), unbroken[ranks])
        if landed >= kills:
            return
    pytest.fail(f"only {landed} kills came before their run's end")


def test_restarts_bring_a_run_whose_rank_was_killed_in_a_save_to_the_same_end(tmp_path, unbroken):
    for attempt in range(5):  # on a busy machine, a run may end before its kill
        run, choice = Run(tmp_path / str(attempt)), random.Random(attempt)
        line = ["--run-dir", run.directory, *JOB, "--devices", 2, "--max-restarts", 1]
        with launched(*line) as launcher:
            victim = aim_at(launcher, "rank", choice)
            wait_for_moment(launcher, run, "save", choice)
            send(launcher, victim)
            run.stderr = finish(launcher, 0)
        assert_same_and_tidy(run, unbroken[2])
        if "restart 1 of 1" in run.stderr:
            return
    pytest.fail("no kill came before its run's end")


class Disk:
    """A small tmpfs that only a mount namespace of its own can see."""

    def __init__(self, holder, mount_point):
        self.mount_point = mount_point
        self.enter = ["nsenter", f"--target={holder.pid}", "--mount", "--root", "--wd"]
        self.path = Path(f"/proc/{holder.pid}/root{mount_point}")

    def remount(self, options):
        subprocess.run(
            [*self.enter, "mount", "-o", f"remount,{options}", self.mount_point], check=True
        )

    def leave_free(self, size):
        with (self.path / "ballast").open("wb") as ballast:
            state = os.statvfs(self.path)
            ballast.write(bytes(state.f_bavail * state.f_frsize - size))

    def fit(self, *arguments, status=0):
        line = command("--run-dir", self.mount_point / "run", "--threads", 1, *JOB, *arguments)
        result = subprocess.run(
            [*self.enter, *line], env=environment(), capture_output=True, text=True, timeout=120
        )
        assert result.returncode == status, result.stderr
        return Run(self.path / "run", result.stderr)


@pytest.fixture
def disk(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0:
        pytest.skip("only root with CAP_SYS_ADMIN can mount a disk")
    script = 'mount -t tmpfs -o size=2m tmpfs "$0" && echo mounted && exec cat'
    line = ["unshare", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Disk(holder, tmp_path)


@pytest.mark.parametrize(("ranks", "free"), [(1, 0), (2, 16384)])
def test_a_full_disk_fails_the_run_and_leaves_its_checkpoints_whole(disk, unbroken, ranks, free):
    saved = disk.fit("--devices", ranks, "--stop-at-step", 20, status=75).checkpoints
    disk.leave_free(free)
    run = disk.fit("--devices", ranks, status=1)
    assert "No space left on device" in run.stderr
    assert run.stderr.count("error:") == 1
    assert run.checkpoints == saved
    copy = Run(disk.mount_point / "copy")  # outside the namespace, this is the ordinary disk
    shutil.copytree(run.directory, copy.directory, symlinks=True)
    assert_all_verify(copy)

    (disk.path / "ballast").unlink()
    run = disk.fit("--devices", ranks)
    shutil.rmtree(copy.directory)
    shutil.copytree(run.directory, copy.directory, symlinks=True)
    assert_same_and_tidy(copy, unbroken[ranks])


def test_a_read_only_directory_is_refused_before_any_rank_starts(disk):
    (disk.path / "run").mkdir()
    disk.remount("ro")
    (message,) = disk.fit(status=2).stderr.splitlines()
    assert "cannot write to the run directory" in message
    assert "Read-only file system" in message


def test_a_limit_on_file_sizes_is_an_error_and_no_crash(tmp_path):
    result = subprocess.run(
        command("--run-dir", tmp_path, *JOB),
        env=environment(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert "crashed" not in result.stderr
