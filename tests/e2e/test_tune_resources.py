"""What each trial gets: processors, GPUs (of a stand-in nvidia-smi) and a clean environment."""

import os

import pytest

from searches import RATES, TOY, Gate, environment_of, search, searching

ON_GPUS = ("--trials", 2, "--gpus-per-trial", 1, "--no-test")


class NvidiaSmi:
    def __init__(self, folder):
        self.answer = folder / "gpus.csv"
        program = folder / "nvidia-smi"
        program.write_text('#!/bin/sh\ncat "$(dirname "$0")/gpus.csv"\n')
        program.chmod(0o755)
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "1,GPU-c"}

    def free(self, *megabytes):
        rows = zip(range(3), "abc", megabytes, strict=True)
        draft = self.answer.with_suffix(".draft")
        draft.write_text("".join(f"{i}, GPU-{uuid}0, {free}, 1000\n" for i, uuid, free in rows))
        draft.replace(self.answer)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_parallel_trials_have_their_own_processors_and_nothing_of_a_launcher(tmp_path):
    gate = Gate(tmp_path, step=5)
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "RANK": "3", "WORLD_SIZE": "4"}
    options = ("--trials", 2, "--parallel", 2, "--no-test")
    arguments = (*TOY, *gate.arguments, "--plugin", "slurm")
    with searching(tmp_path / "s", RATES, options, arguments, env=job) as driver:
        driver.wait_until(lambda: gate.pid(0) and gate.pid(1))
        first, second = (os.sched_getaffinity(gate.pid(number)) for number in (0, 1))
        inherited = environment_of(gate.pid(0))
        gate.open()
        result = driver.finish(0)
    assert not first & second
    assert len(first) == len(second) == len(os.sched_getaffinity(0)) // 2
    assert result.run(0).config["threads"] == len(first)
    assert not job.keys() & inherited.keys()
    assert "slurm" not in result.run(0).config["plugin"]


def test_a_trial_waits_for_a_visible_gpu_with_its_memory_free(tmp_path):
    gate, smi = Gate(tmp_path, step=5), NvidiaSmi(tmp_path)
    smi.free(1000, 100, 990)
    options, arguments = (*ON_GPUS, "--parallel", 2), (*TOY, *gate.arguments)
    with searching(tmp_path / "s", RATES, options, arguments, env=smi.env) as driver:
        driver.wait_until(lambda: gate.pid(0) and "waiting for a GPU" in driver.log.read_text())
        assert not (tmp_path / "s" / "trials" / "0001").exists()
        smi.free(1000, 950, 990)
        driver.wait_until(lambda: gate.pid(1))
        given = [environment_of(gate.pid(number))["CUDA_VISIBLE_DEVICES"] for number in (0, 1)]
        gate.open()
        driver.finish(0)
    assert given == ["GPU-c", "1"]


def test_more_gpus_than_are_visible_are_refused_before_anything_is_written(tmp_path):
    env = NvidiaSmi(tmp_path).env
    refused = search(tmp_path / "s", RATES, (*ON_GPUS, "--parallel", 3), status=2, env=env)
    assert "need 3, but 2 are visible" in refused.stderr
    assert not (tmp_path / "s").exists()
