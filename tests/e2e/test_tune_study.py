"""Samplers and the table, on made-up trials."""

import itertools
import math
import random
import statistics

import optuna
import pytest

from dshost.tune.errors import UsageError
from dshost.tune.space import Choice, Integers, Range
from dshost.tune.study import Method, Study
from dshost.tune.table import table, width_of
from dshost.tune.trial import ENDED, Goal, Trial

GOAL = Goal("val/loss", "min", "last")
SPACE = {
    "batch-size": Integers(range(16, 65, 16)),
    "clip-norm": Choice((None, 1.5, "none")),
    "model.dropout": Range(0, 0.5, log=False),
    "optim.lr": Range(1e-6, 1, log=True),
}


def explore(sampler, count, seed=0, space=SPACE, reopen_at=None):
    """The best rate is 0.01, and any above 0.1 diverges."""
    storage = optuna.storages.InMemoryStorage()
    points = []
    for number in range(count):
        if number in (0, reopen_at):
            study = Study(storage, "s", space, GOAL, Method(sampler, seed, "none", 1, 3))
            study.load()
        trial = study.ask()
        rate = trial.params.get("optim.lr", 0.01)
        trial.state = "diverged" if rate > 0.1 else "finished"
        if trial.state == "finished":
            study.record(trial, 1, 10, abs(math.log10(rate) + 2))
        study.tell(trial)
        points.append(trial.params)
    return points


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_the_seed_alone_decides_the_values_however_often_the_search_resumes(sampler):
    points = explore(sampler, 14)
    assert points == explore(sampler, 14, reopen_at=12) == explore(sampler, 14, reopen_at=3)
    assert points != explore(sampler, 14, seed=1)
    assert len({point["optim.lr"] for point in points}) == 14


def test_random_values_follow_their_distributions():
    points = explore("random", 200)
    assert {point["batch-size"] for point in points} == {16, 32, 48, 64}
    assert {point["clip-norm"] for point in points} == {None, 1.5, "none"}
    assert 0.2 < statistics.median(point["model.dropout"] for point in points) < 0.3
    assert 2e-4 < statistics.median(point["optim.lr"] for point in points) < 5e-3


def test_tpe_closes_in_on_the_best_rate():
    def miss(points):
        return statistics.median(abs(math.log10(point["optim.lr"]) + 2) for point in points[30:])

    assert miss(explore("tpe", 60)) < miss(explore("random", 60)) / 2


def test_a_grid_visits_each_point_once_and_refuses_a_range():
    finite = {key: SPACE[key] for key in ("batch-size", "clip-norm")}
    points = explore("grid", 12, space=finite, reopen_at=5)
    every = itertools.product(*(dimension.values for dimension in finite.values()))
    assert {tuple(point.values()) for point in points} == set(every)
    with pytest.raises(UsageError, match=r"cannot cover the range of 'model\.dropout'"):
        explore("grid", 1)


def test_a_trial_whose_sampling_was_cut_short_gets_the_rest_of_its_values():
    storage = optuna.storages.InMemoryStorage()
    optuna.create_study(storage=storage, study_name="s").ask().suggest_int(
        "batch-size", 16, 64, step=16
    )
    (trial,) = Study(storage, "s", SPACE, GOAL, Method("tpe", 0, "asha", 1, 3)).load()
    assert (trial.state, trial.params.keys()) == ("waiting", SPACE.keys())


@pytest.mark.parametrize("write", ["set_trial_intermediate_value", "set_trial_user_attr"])
def test_a_report_that_was_cut_short_stores_no_step_without_its_value(monkeypatch, write):
    def open_study():
        return Study(storage, "s", SPACE, GOAL, Method("tpe", 0, "asha", 1, 3))

    def die(*_):
        raise KeyboardInterrupt

    storage = optuna.storages.InMemoryStorage()
    study = open_study()
    trial = study.ask()
    study.record(trial, 1, 10, 0.9)
    monkeypatch.setattr(storage, write, die)
    with pytest.raises(KeyboardInterrupt):
        study.record(trial, 2, 20, 0.5)
    monkeypatch.undo()

    study = open_study()
    (trial,) = study.load()
    assert trial.step == 10
    study.record(trial, 2, 20, 0.5)
    assert (trial.step, trial.values) == (20, {1: 0.9, 2: 0.5})


def test_the_table_fits_any_terminal_and_keeps_the_running_and_the_best_trial():
    chance = random.Random(0)
    for _ in range(300):
        trials = [
            Trial(
                number,
                {"a.name": chance.choice(["宽" * 30, "e\u0301", "a\nb"]), "optim.lr": 1 / 3e7},
                chance.choice(ENDED),
                step=chance.randrange(10**6),
                values={1: chance.random()},
            )
            for number in range(chance.randint(2, 40))
        ]
        trials[0].state, trials[-1].state = "finished", "running"
        width, height = chance.randint(26, 120), chance.randint(4, 30)
        lines = table(trials, GOAL, width, height)
        assert len(lines) <= height
        assert all(width_of(line) <= width and line.isprintable() for line in lines)
        assert "val/loss" in lines[0]
        rows = [line.split()[:2] for line in lines]
        assert [f"*{GOAL.best_of(trials).number}", "finished"] in rows
        assert [str(trials[-1].number), "running"] in rows
