"""Ranks that misbehave, signals, the run directory's lock, and jobs of several processes."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from harness import TEST_PLUGINS, Run, command, dshost, fit, wait_until
from processes import finish, free_port, launched, listeners_of, logged_step, run_until, send

ENDLESS = ["--max-steps", 10**9, "--log-every", 1, "toy"]


def fault(how, rank=1, step=3):
    options = {"how": how, "rank": rank, "step": step}
    return ["--plugin=host_fault", *(f"--host_fault.{k}={v}" for k, v in options.items())]


def rank_pids(directory):
    logs = "".join(log.read_text() for log in sorted(directory.glob("logs/rank-*.log")))
    return [int(pid) for pid in re.findall(r"as rank \d+ of \d+, pid (\d+)", logs)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_no_rank_is_left(directory, count):
    assert [is_running(pid) for pid in rank_pids(directory)] == [False] * count


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *line, **env: stack.enter_context(launched(*line, cwd=tmp_path, **env))


@pytest.fixture
def training(start, tmp_path):
    """A launcher whose two ranks have begun to train in tmp_path."""
    launcher = start("--run-dir", tmp_path, "--devices", 2, *ENDLESS)
    history = tmp_path / "metrics.jsonl"
    wait_until(lambda: history.exists() and history.stat().st_size > 0)
    return launcher


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("fail", "the kettle is empty"),
        ("abort", "SIGABRT"),
        ("segfault", "SIGSEGV"),
        ("kill", "it probably ran out of memory"),
        ("exit", "exited unexpectedly with status 0"),
    ],
)
def test_one_ranks_end_is_reported_as_the_only_cause(tmp_path, how, words):
    run = fit(tmp_path, "--devices", 2, *fault(how), *ENDLESS, status=1, cwd=tmp_path)
    assert run.stderr.count("error:") == 1
    assert re.search(r"rank 1 .* in plugin 'host_fault' while handling .* step 3", run.stderr)
    for report in [run.stderr, run.summary["error"], (tmp_path / "logs/rank-1.log").read_text()]:
        assert words in report
    assert (run.summary["status"], run.summary["step"]) == ("failed", 3)
    assert_no_rank_is_left(tmp_path, 2)


def test_missing_data_is_reported_once(tmp_path):
    line = ["--devices", 2, "--model.data", tmp_path / "absent", "fashion_mnist"]
    run = fit(tmp_path, *line, status=1)
    (message,) = [line for line in run.stderr.splitlines() if "error:" in line]
    assert re.search(r"rank \d .* opening the data.*/absent/", message)
    assert_no_rank_is_left(tmp_path, 2)


def test_a_frozen_rank_is_named_and_killed(tmp_path):
    run = fit(tmp_path, "--devices", 2, "--timeout", 8, *fault("freeze"), *ENDLESS, status=1)
    assert "rank 1 never answered; it was stuck in plugin 'host_fault'" in run.stderr
    assert_no_rank_is_left(tmp_path, 2)


def test_a_lone_rank_that_freezes_is_named_and_killed(tmp_path):
    run = fit(tmp_path, "--timeout", 2, *fault("freeze", rank=0), *ENDLESS, status=1, timeout=60)
    assert run.summary["error"] == (
        "rank 0 made no progress within --timeout; it was stuck in plugin 'host_fault' while "
        "handling an event, at step 3"
    )
    assert run.summary["error"] in run.stderr
    assert_no_rank_is_left(tmp_path, 1)


@pytest.mark.parametrize("how", ["toil", "dawdle"])
def test_a_lone_rank_that_is_only_slow_is_left_alone(tmp_path, how):
    slow = [*fault(how, rank=0), "--host_fault.seconds", 3]
    run = fit(tmp_path, "--timeout", 1, *slow, "--max-steps", 5, "toy")
    assert "in plugin 'host_fault' while handling an event, at step 3; it may only" in run.stderr


@pytest.mark.slow
def test_ranks_that_all_freeze_together_are_killed(tmp_path):
    line = ["--devices", 2, "--timeout", 4, *fault("freeze", rank=-1), *ENDLESS]
    assert "made no progress" in fit(tmp_path, *line, status=1).stderr
    assert_no_rank_is_left(tmp_path, 2)


def test_a_rank_that_hangs_on_its_way_out_is_killed(tmp_path):
    line = ["--devices", 2, "--timeout", 8, "--max-steps", 2, *fault("freeze", step=-1), "toy"]
    assert re.search("rank 1 .* stuck", fit(tmp_path, *line, status=1).stderr)
    assert_no_rank_is_left(tmp_path, 2)


def test_a_refusal_at_start_leaves_an_earlier_summary_alone(tmp_path):
    finished = fit(tmp_path, "--max-steps", 2, "toy").summary
    run = fit(tmp_path, *fault("refuse", rank=0, step=0), "toy", status=2)
    assert "bring a kettle" in run.stderr
    assert run.summary == finished


def test_a_restart_ends_as_an_unbroken_run_does(tmp_path):
    line = ["--devices", 2, "--plugin", "ckpt", "--ckpt.every", 2, "--max-steps", 12, "toy"]
    once = [*fault("abort", step=9), "--host_fault.once", tmp_path / "once", "--resume", "never"]
    restarted = fit(tmp_path / "restarted", "--max-restarts", 1, *once, *line, cwd=tmp_path)
    assert "restart 1 of 1" in restarted.stderr
    assert restarted.weights_hash == fit(tmp_path / "unbroken", *line).weights_hash


def test_restarts_run_out(tmp_path):
    run = fit(tmp_path, "--max-restarts", 2, *fault("fail", rank=0), "toy", status=1)
    assert run.stderr.count("the kettle is empty") == 3


def test_a_restart_that_dies_while_starting_is_restarted_too(start, tmp_path):
    launcher = start("--run-dir", tmp_path, "--max-restarts", 2, *ENDLESS)
    wait_until(lambda: logged_step(tmp_path) > 0)
    for attempt in range(3):
        wait_until(lambda started=attempt: len(rank_pids(tmp_path)) > started)
        os.kill(rank_pids(tmp_path)[-1], signal.SIGKILL)
    assert "restart 2 of 2" in finish(launcher, 1)


def test_messages_carry_rank_and_plugin_and_no_secret(tmp_path):
    line = ["--devices", 2, "--max-steps", 3, *fault("talk"), "--host_fault.token=hunter2", "toy"]
    run = fit(tmp_path, *line, env={"OMP_NUM_THREADS": "7"})
    assert [line for line in run.stderr.splitlines() if "host_fault:" in line] == [
        "[rank 1] host_fault: warning: the token has 7 letters",
        "[rank 1] host_fault: warning: OMP_NUM_THREADS is 1",
    ]
    log = (tmp_path / "logs/rank-1.log").read_text()
    assert re.search(r"^[\d-]{10} [\d:.]{12} debug host_fault: a detail$", log, re.MULTILINE)
    assert "some news" in log
    assert not any(b"hunter2" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_a_message_clears_a_terminals_line_first():
    screen, terminal = os.openpty()
    subprocess.run(command(), stderr=terminal, check=False)
    shown = os.read(screen, 1000)
    os.close(terminal)
    os.close(screen)
    assert shown.startswith(b"\r\x1b[Kdshost: error:")


def test_ranks_die_with_the_launcher(training, tmp_path):
    pids = rank_pids(tmp_path)
    assert [is_running(pid) for pid in pids] == [True, True]
    training.kill()
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.usefixtures("training")
def test_nothing_listens_beyond_loopback(tmp_path):
    addresses = [address for pid in rank_pids(tmp_path) for address, _ in listeners_of(pid)]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses


def test_a_directory_in_use_names_its_holder(training, tmp_path):
    result = dshost("--run-dir", tmp_path, "toy", status=2)
    assert f"in use by pid {training.pid} on {socket.gethostname()}" in result.stderr


def test_a_signal_to_one_rank_stops_them_all(training, tmp_path):
    os.kill(rank_pids(tmp_path)[1], signal.SIGUSR1)
    assert "SIGUSR1" in finish(training, 75)
    assert Run(tmp_path).summary["status"] == "stopped"


def test_a_signal_before_the_ranks_exist_is_not_lost(start, tmp_path):
    config = tmp_path / "pipe"
    os.mkfifo(config)
    launcher = start("--config", config, *ENDLESS)
    with config.open("w") as pipe:  # opens once the launcher is reading
        launcher.terminate()
        pipe.write("{}")
    finish(launcher, 75)


def test_one_ctrl_c_and_repeated_terms_stop_in_good_order(training, tmp_path):
    os.killpg(training.pid, signal.SIGINT)
    wait_until(lambda: training.terminate() or training.poll() is not None)
    finish(training, 75)
    assert Run(tmp_path).checkpoints == [Run(tmp_path).summary["step"]]


def test_a_second_ctrl_c_quits_although_a_rank_is_frozen(start, tmp_path):
    frozen = tmp_path / "frozen"
    line = ["--devices", 2, *fault("freeze"), "--host_fault.once", frozen, *ENDLESS]
    launcher = start("--run-dir", tmp_path, *line)
    wait_until(frozen.exists)
    # Too far apart to count as one.
    os.killpg(launcher.pid, signal.SIGINT)
    time.sleep(2)
    os.killpg(launcher.pid, signal.SIGINT)
    assert "second Ctrl-C" in finish(launcher, 130)
    assert_no_rank_is_left(tmp_path, 2)


def test_further_ctrl_cs_do_not_lose_the_report(start, tmp_path):
    frozen = tmp_path / "frozen"
    line = [*fault("freeze", rank=0), "--host_fault.once", frozen, *ENDLESS]
    launcher = start("--run-dir", tmp_path, *line)
    wait_until(frozen.exists)
    while launcher.poll() is None:
        send(launcher, -launcher.pid, signal.SIGINT)
    assert "second Ctrl-C" in finish(launcher, 130)
    assert "second Ctrl-C" in Run(tmp_path).summary["error"]


def test_a_second_ctrl_c_before_the_ranks_exist_is_reported(start, tmp_path):
    config = tmp_path / "pipe"
    os.mkfifo(config)
    launcher = start("--config", config, *ENDLESS)
    with config.open("w"):  # opens once the launcher is reading
        run_until(launcher, lambda: send(launcher, launcher.pid, signal.SIGINT))
    assert "second Ctrl-C" in finish(launcher, 130)


def test_a_closed_pipe_does_not_end_the_run(start, tmp_path):
    launcher = start("--run-dir", tmp_path, *fault("talk", rank=0), "--max-steps", 5, "toy")
    launcher.stderr.close()
    assert launcher.wait(timeout=120) == 0


def test_runs_started_together_get_their_own_directories(start, tmp_path):
    for launcher in [start("--max-steps", 1, "toy") for _ in range(3)]:
        finish(launcher, 0)
    assert len(list(tmp_path.glob("runs/toy/*/summary.json"))) == 3


def test_evaluating_a_run_writes_beside_it(tmp_path):
    trained = fit(tmp_path, "--plugin", "ckpt", "--max-steps", 2, "toy").summary
    dshost("validate", "--run-dir", tmp_path, "toy")
    assert (tmp_path / "validate/logs/rank-0.log").exists()
    assert Run(tmp_path).summary == trained


@pytest.mark.parametrize(("local_count", "devices"), [(2, 1), (1, 2)])
def test_a_schedulers_processes_form_one_job(start, tmp_path, local_count, devices):
    line = ["--max-steps", 5, "toy"]
    cluster = {"COUNT": 2, "LOCAL_COUNT": local_count, "PORT": free_port(), "JOB": "../42"}
    env = {f"TEST_CLUSTER_{name}": value for name, value in cluster.items()}
    job = [start("--devices", devices, *line, TEST_CLUSTER_PROCESS=i, **env) for i in (1, 0)]
    for launcher in job:
        finish(launcher, 0)
    (directory,) = tmp_path.glob("runs/toy/___42-*")
    alone = fit(tmp_path / "alone", "--devices", 2 * devices, *line)
    assert Run(directory).weights_hash == alone.weights_hash


@pytest.fixture
def start_job(start, tmp_path):
    """Starts a launcher of one rank for each of a job's processes."""

    def run(count, *line):
        env = {"TEST_CLUSTER_COUNT": count, "TEST_CLUSTER_PORT": free_port()}
        line = ["--run-dir", tmp_path, *line]
        return [start(*line, TEST_CLUSTER_PROCESS=i, **env) for i in range(count)]

    return run


def test_a_frozen_rank_of_another_process_is_named_and_its_launcher_ends(start_job, tmp_path):
    job = start_job(3, "--timeout", 8, *fault("freeze", rank=2), *ENDLESS)
    for report in [*(finish(launcher, 1) for launcher in job), Run(tmp_path).summary["error"]]:
        assert re.findall("rank . (?:never|is).*", report) == [
            "rank 2 never answered; it was stuck in plugin 'host_fault' while handling an event, "
            "at step 3"
        ]
    assert_no_rank_is_left(tmp_path, 3)

    for launcher in start_job(2, "--max-steps", 5, "toy"):
        finish(launcher, 0)
    assert not (tmp_path / "logs/stalls").exists()


def test_a_stopped_rank_of_another_process_is_named(start_job, tmp_path):
    job = start_job(2, "--timeout", 8, *ENDLESS)
    wait_until(lambda: logged_step(tmp_path) > 0)
    os.kill(rank_pids(tmp_path)[0], signal.SIGSTOP)
    for report in [*(finish(launcher, 1) for launcher in job), Run(tmp_path).summary["error"]]:
        assert "rank 0 never answered; it was stopped by a signal" in report
    assert_no_rank_is_left(tmp_path, 2)


def test_the_rank_of_a_silent_launcher_is_named_as_unreachable(start_job, tmp_path):
    first, second = start_job(2, *ENDLESS)
    wait_until(lambda: logged_step(tmp_path) > 0)
    second.kill()
    assert "rank 1 is unreachable" in finish(first, 1)


def test_a_crash_in_another_process_is_named(start_job):
    for launcher in start_job(2, *fault("segfault"), *ENDLESS):
        assert "rank 1 crashed with SIGSEGV" in finish(launcher, 1)


def test_ranks_that_are_all_slow_together_are_left_alone(start_job, tmp_path):
    slow = [*fault("dawdle", rank=-1), "--host_fault.seconds", 9]
    job = start_job(2, "--timeout", 8, *slow, "--max-steps", 5, "toy")
    wait_until(lambda: len(list(tmp_path.glob("logs/stalls/*.process-?"))) == 2)
    for launcher in job:
        finish(launcher, 0)
    assert not (tmp_path / "logs/stalls").exists()


@pytest.mark.parametrize("beginning", ["never", "a path"])
def test_a_requeue_keeps_its_own_jobs_progress_and_no_others(tmp_path, beginning):
    directory = tmp_path / "run"
    copied_in = [2] if beginning == "a path" else []
    if copied_in:
        beginning = fit(tmp_path / "seed", "--stop-at-step", 2, "toy", status=75).directory

    def attempt(job, restarted, step):
        cluster = {"COUNT": 1, "JOB": job, "RESTARTED": restarted}
        env = {f"TEST_CLUSTER_{name}": str(value) for name, value in cluster.items()}
        line = ["--resume", beginning, "--stop-at-step", step, "toy"]
        return fit(directory, *line, status=75, env=env)

    attempt(job=1, restarted=0, step=4)
    assert f"resuming from {directory}/checkpoints/step-00000004" in attempt(1, 1, 6).stderr
    assert not (directory / "set-aside").exists()
    assert attempt(job=2, restarted=1, step=3).checkpoints == [*copied_in, 3]
    assert (directory / "set-aside/run-1/checkpoints/step-00000006").exists()


def test_a_jobs_directory_depends_on_what_alters_the_result(tmp_path):
    env = {"TEST_CLUSTER_COUNT": "1", "TEST_CLUSTER_JOB": "42"}
    for flags, count in [([], 1), (["--log-every=1"], 1), (["--seed=1"], 2)]:
        dshost(*flags, "--plugin=ckpt", "--max-steps=1", "toy", cwd=tmp_path, env=env)
        assert len(list(tmp_path.glob("runs/toy/42-*"))) == count


def test_several_processes_need_a_job_id_or_a_directory(start):
    launcher = start("toy", TEST_CLUSTER_COUNT=2, TEST_CLUSTER_PORT=free_port())
    assert "pass --run-dir" in finish(launcher, 2)


def test_a_job_that_was_given_a_gpu_does_not_train_on_the_cpu_unasked():
    driver = {"LD_LIBRARY_PATH": str(TEST_PLUGINS / "mock-driver")}
    job = {"SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "0"}
    stub_library = driver | {"TEST_GPUS": "-34"}
    for state, words in [(stub_library, "--nv"), (driver | {"TEST_GPUS": "0"}, "finds none")]:
        assert words in dshost("--dry-run", "toy", env=job | state, status=1).stderr
        dshost("--dry-run", "--accelerator=cpu", "toy", env=job | state)
        dshost("--dry-run", "toy", env=job | state | {"CUDA_VISIBLE_DEVICES": ""})


def test_a_taken_port_is_named(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        launcher = start("toy", TEST_CLUSTER_COUNT=2, TEST_CLUSTER_PORT=port, TEST_CLUSTER_JOB=1)
        assert f"port {port}: Address already in use" in finish(launcher, 1)
    assert list(tmp_path.iterdir()) == []
