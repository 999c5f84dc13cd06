"""An interrupted search loses no trial, leaves none running, and ends as an unbroken one does."""

import contextlib
import os
import random
import signal
import time

import pytest

from harness import wait_until
from searches import PATIENCE, RATES, TOY, Gate, processes_naming, search, searching

OPTIONS = ("--trials", 3, "--pruner", "none", "--no-test")


def outcome(result):
    runs = [result.run(trial["number"]) for trial in result.trials]
    return result.trials, [(run.weights_hash, run.history()) for run in runs]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(search(tmp_path_factory.mktemp("unbroken") / "s", RATES, OPTIONS))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_search_resumes_its_trial_from_its_checkpoint(tmp_path, unbroken, number):
    gate = Gate(tmp_path, step=15)
    directory, arguments = tmp_path / "s", (*TOY, *gate.arguments)
    gate.open(0)
    with searching(directory, RATES, OPTIONS, arguments) as driver:
        driver.wait_until(lambda: gate.pid(1))
        os.killpg(driver.process.pid, number)
        driver.wait_until(
            lambda: driver.process.poll() is not None or "stopping" in driver.log.read_text()
        )
        gate.open()
        stopped = driver.finish(-number if number == signal.SIGKILL else 75)
    if number != signal.SIGKILL:
        assert stopped.states == ["finished", "stopped"]
        assert processes_naming(directory) == []
        assert "run the same command to resume" in stopped.stderr
    assert stopped.status == (None if number == signal.SIGKILL else "stopped")
    wait_until(lambda: not processes_naming(directory), PATIENCE)
    assert stopped.run(1).summary["status"] == "stopped"
    (step,) = stopped.run(1).checkpoints
    assert step >= 15

    resumed = search(directory, RATES, OPTIONS, arguments)
    log = (resumed.run(1).directory / "logs" / "rank-0.log").read_text()
    assert f"resuming from {resumed.run(1).directory}/checkpoints/step-{step:08d}" in log
    assert outcome(resumed) == unbroken
    assert resumed.status == "finished"


@pytest.mark.parametrize(
    ("edited", "cause"), [('{"seed": 7}', "seed was 0, is 7"), ('{"seed":', "base.json")]
)
def test_a_config_file_that_is_edited_mid_search_reaches_no_trial(
    tmp_path, unbroken, edited, cause
):
    gate, config = Gate(tmp_path, step=15), tmp_path / "base.json"
    directory, arguments = tmp_path / "s", (*TOY, *gate.arguments, "--config", config)
    config.write_text("{}")
    with searching(directory, RATES, OPTIONS, arguments) as driver:
        driver.wait_until(lambda: gate.pid(0))
        config.write_text(edited)
        gate.open()
        stopped = driver.finish(2)
    assert cause in stopped.stderr.partition("has changed under the search")[2]
    assert (stopped.states, stopped.status) == (["finished"], "failed")
    config.write_text("{}")
    assert outcome(search(directory, RATES, OPTIONS, arguments)) == unbroken


def test_a_second_driver_is_refused_and_a_successor_waits_for_orphans(tmp_path, unbroken):
    # Held at its last step, the orphan finishes with nobody to hear its last validation.
    gate = Gate(tmp_path, step=30)
    directory, arguments = tmp_path / "s", (*TOY, *gate.arguments)
    with searching(directory, RATES, OPTIONS, arguments) as first:
        first.wait_until(lambda: gate.pid(0))
        refused = search(directory, RATES, OPTIONS, arguments, status=2)
        assert f"is in use by pid {first.process.pid}" in refused.stderr
    with searching(directory, RATES, OPTIONS, arguments) as second:
        second.wait_until(lambda: "waiting for trial 0" in second.log.read_text())
        gate.open()
        assert outcome(second.finish(0)) == unbroken


def test_a_second_ctrl_c_quits_at_once_and_loses_no_trial(tmp_path):
    gate = Gate(tmp_path, step=15)
    with searching(tmp_path / "s", RATES, OPTIONS, (*TOY, *gate.arguments)) as driver:
        driver.wait_until(lambda: gate.pid(0))
        driver.process.send_signal(signal.SIGINT)
        driver.wait_until(lambda: "stopping" in driver.log.read_text())
        time.sleep(0.1)  # any sooner, and it would count as an echo of the first
        driver.process.send_signal(signal.SIGINT)
        assert driver.finish(130).states == ["stopped"]
    wait_until(lambda: not processes_naming(tmp_path / "s"), PATIENCE)


def test_a_finished_search_takes_more_trials_but_not_the_loss_of_its_storage(tmp_path, unbroken):
    directory = tmp_path / "s"
    search(directory, RATES, (*OPTIONS, "--trials", 2))
    assert outcome(search(directory, RATES, OPTIONS)) == unbroken
    (directory / "optuna.db").unlink()
    assert "the storage lacks trials" in search(directory, RATES, OPTIONS, status=2).stderr


@pytest.mark.slow
def test_kills_at_random_moments_change_no_trial(tmp_path):
    options = (*OPTIONS, "--trials", 8, "--sampler", "random", "--keep", 2)
    arguments = (*TOY, "--max-steps", 200)
    expected = outcome(search(tmp_path / "unbroken", RATES, options, arguments))
    chance, directory = random.Random(0), tmp_path / "killed"
    for _ in range(10):
        with searching(directory, RATES, (*options, "--parallel", 2), arguments) as driver:
            lines = chance.randint(1, 25)
            wait_until(
                lambda lines=lines, driver=driver: (
                    driver.log.read_text().count("\n") >= lines or driver.process.poll() is not None
                ),
                PATIENCE,
            )
            time.sleep(chance.uniform(0, 0.02))
            driver.process.kill()
            # Half the time the trials go too, as in a power cut.
            for pid in processes_naming(directory / "trials") if chance.random() < 0.5 else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    result = search(directory, RATES, options, arguments)
    assert outcome(result) == expected
    assert sum(bool(result.run(number).checkpoints) for number in range(8)) == 2
    assert processes_naming(directory) == []
