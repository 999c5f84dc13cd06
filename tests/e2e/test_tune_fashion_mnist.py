"""A search on real data, killed halfway."""

import json

import pytest

from harness import fit, wait_until
from searches import PATIENCE, Gate, local_ray, processes_naming, search, searching

RUN = ("fashion_mnist", "--max-steps", 90, "--val-every", 10, "--limit-val-batches", 16)
BAD_RATE = ("--optim.lr", 1e-5)
SPACE = {"optim.lr": {"loguniform": [1e-5, 1e-1]}}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["optuna", "ray"])
def test_twelve_trials_prune_and_beat_a_bad_rate_though_killed_halfway(tmp_path, backend):
    gate = Gate(tmp_path, step=5)
    gate.open(*range(6))
    directory, arguments = tmp_path / "search", (*RUN, *BAD_RATE, *gate.arguments)
    options = ("--trials", 12, "--parallel", 2, "--backend", backend)
    with local_ray(tmp_path) as env:
        scratch = env["RAY_TMPDIR"]
        with searching(directory, SPACE, options, arguments, env) as driver:
            driver.wait_until(lambda: gate.pid(6) and gate.pid(7))
            driver.process.kill()
            before = driver.finish(-9).trials
        gate.open()
        wait_until(lambda: not processes_naming(tmp_path) + processes_naming(scratch), PATIENCE)
        result = search(directory, SPACE, options, arguments, env=env)
    print(result.stderr)

    assert processes_naming(tmp_path) == []
    assert len(result.trials) == 12
    assert set(result.states) == {"finished", "pruned"}
    assert result.trials[:6] == before[:6]
    assert [trial["params"] for trial in result.trials[:8]] == [trial["params"] for trial in before]

    bad = fit(tmp_path / "bad", *RUN, *BAD_RATE).summary["metrics"]
    best = fit(tmp_path / "best", "--config", directory / "best.json").summary["metrics"]
    print(bad, best)
    assert best["val/loss"] < bad["val/loss"] / 2
    (tested,) = directory.glob("trials/*/test/summary.json")
    assert json.loads(tested.read_text())["metrics"]["test/accuracy"] > 0.7
