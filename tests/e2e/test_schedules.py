"""Each schedule's `lr` column against the scheduler or formula that defines it."""

import json
import math
import random

import pytest
import torch
from torch.optim import lr_scheduler
from transformers import optimization

from harness import dshost, fit

RATE = 0.01
STEPS = 100


def train(directory, options, *extra, steps=STEPS, **keywords):
    fixed = f"toy --optim.lr {RATE} --log-every 1 --max-epochs 1000 --max-steps {steps}"
    return fit(directory, *fixed.split(), *options.split(), *extra, **keywords)


def rates_of(make_scheduler, scores=None):
    """The rate of each update, stepping the scheduler as a PyTorch loop does."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=RATE)
    scheduler = make_scheduler(optimizer)
    rates = []
    for step in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*([scores[step]] if scores else []))
    return rates


def same(rates):
    return pytest.approx(rates, rel=1e-12, abs=1e-17)


PEERS = {
    "constant": optimization.get_constant_schedule,
    "constant --sched.warmup 10": lambda o: optimization.get_constant_schedule_with_warmup(o, 10),
    "linear": lambda o: optimization.get_linear_schedule_with_warmup(o, 0, STEPS),
    "linear --sched.warmup 7 --sched.total 80": lambda o: (
        optimization.get_linear_schedule_with_warmup(o, 7, 80)
    ),
    "polynomial": lambda o: optimization.get_polynomial_decay_schedule_with_warmup(o, 0, STEPS),
    "polynomial --sched.warmup 9 --sched.total 80 --sched.power 2 --sched.end-lr 1e-4": lambda o: (
        optimization.get_polynomial_decay_schedule_with_warmup(o, 9, 80, lr_end=1e-4, power=2)
    ),
    "cosine --sched.warmup 10": lambda o: optimization.get_cosine_schedule_with_warmup(
        o, 10, STEPS
    ),
    "cosine --sched.cycles 1.75": lambda o: optimization.get_cosine_schedule_with_warmup(
        o, 0, STEPS, num_cycles=1.75
    ),
    "step --sched.step-size 30": lambda o: lr_scheduler.StepLR(o, 30),
    "step --sched.step-size 7 --sched.gamma 0.8 --sched.warmup 10": lambda o: lr_scheduler.LambdaLR(
        o, lambda n: min(n / 10, 1) * 0.8 ** (n // 7)
    ),
}


@pytest.mark.parametrize("options", PEERS)
def test_rates_match_the_peer(tmp_path, options):
    run = train(tmp_path, f"--sched.name {options}")
    assert run.series("lr") == same(rates_of(PEERS[options]))


@pytest.mark.parametrize(
    ("options", "peer"),
    [
        (
            "constant --sched.warmup 3",
            lambda o: optimization.get_constant_schedule_with_warmup(o, 3),
        ),
        (
            "linear --sched.warmup 2",
            lambda o: optimization.get_linear_schedule_with_warmup(o, 2, 10),
        ),
        ("polynomial", lambda o: optimization.get_polynomial_decay_schedule_with_warmup(o, 0, 10)),
        (
            "cosine --sched.warmup 2",
            lambda o: optimization.get_cosine_schedule_with_warmup(o, 2, 10),
        ),
        (
            "rsqrt --sched.warmup 4",
            lambda o: lr_scheduler.LambdaLR(o, lambda n: rsqrt(n, 4, 1) / RATE),
        ),
        ("step --sched.step-size 3", lambda o: lr_scheduler.StepLR(o, 3)),
    ],
)
def test_by_epoch_the_rate_changes_only_between_epochs(tmp_path, options, peer):
    run = train(tmp_path, f"--model.samples 80 --sched.interval epoch --sched.name {options}")
    by_epoch = rates_of(peer)
    assert run.series("lr") == same([by_epoch[step // 10] for step in range(STEPS)])


def test_cosine_has_floors_and_holds_still_past_its_end(tmp_path):
    def factor(n):
        if n < 10:
            return 0.2 + 0.8 * n / 10
        return max(0.1, (1 + math.cos(2 * math.pi * 0.7 * min(1, (n - 10) / 70))) / 2)

    run = train(
        tmp_path,
        "--sched.name cosine --sched.warmup 10 --sched.warmup-min 0.2 --sched.min 0.1"
        " --sched.cycles 0.7 --sched.total 80",
    )
    assert run.series("lr") == same([RATE * factor(n) for n in range(STEPS)])


def rsqrt(n, warmup, hidden):
    ramp = min(n / warmup, 1) if warmup else 1
    return max(RATE * ramp / math.sqrt(max(warmup, n, 1)) / math.sqrt(hidden), 1e-7)


@pytest.mark.parametrize(("warmup", "hidden"), [(0, 1), (12, 256), (5, 10**9)])
def test_rsqrt_follows_its_formula(tmp_path, warmup, hidden):
    run = train(tmp_path, f"--sched.name rsqrt --sched.warmup {warmup} --sched.hidden {hidden}")
    assert run.series("lr") == same([rsqrt(n, warmup, hidden) for n in range(STEPS)])


def wandering_scores(trend):
    chance = random.Random(7)
    scores = [1 + trend * n / 400 + chance.uniform(-0.1, 0.1) for n in range(STEPS)]
    scores[20] = math.nan
    return scores


def plateau(scores):
    return (
        "--sched.name plateau --sched.monitor val/score --val-every 1 --plugin scripted"
        f" --scripted.scores {','.join(map(repr, scores))} "
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"factor": 0.5, "patience": 2, "cooldown": 3, "threshold": 0.02, "min_lr": 1e-4},
        {"mode": "max", "factor": 0.7, "patience": 1, "threshold": 0.03},
        {"mode": "max", "factor": 0.5, "patience": 3, "threshold": 0.05, "threshold_mode": "abs"},
        {"patience": 0},  # cuts until a cut is smaller than eps
    ],
    ids=str,
)
def test_plateau_matches_pytorch(tmp_path, settings):
    scores = wandering_scores(1 if settings.get("mode") == "max" else -1)
    flags = " ".join(f"--sched.{key.replace('_', '-')} {value}" for key, value in settings.items())
    expected = rates_of(lambda o: lr_scheduler.ReduceLROnPlateau(o, **settings), scores)
    assert expected[-1] < RATE
    assert train(tmp_path, plateau(scores) + flags).series("lr") == same(expected)


def test_plateau_watches_the_validation_loss_of_each_epoch(tmp_path):
    settings = {"patience": 0, "threshold": 0.2, "factor": 0.5}
    flags = " ".join(f"--sched.{key} {value}" for key, value in settings.items())
    run = train(tmp_path, f"--model.samples 80 --sched.name plateau {flags}")
    losses = run.series("val/loss") + [0] * STEPS
    by_epoch = rates_of(lambda o: lr_scheduler.ReduceLROnPlateau(o, **settings), losses)
    assert by_epoch[9] < RATE
    assert run.series("lr") == same([by_epoch[step // 10] for step in range(STEPS)])


def test_plateau_resumes_with_its_patience_and_cooldown(tmp_path):
    options = plateau(wandering_scores(-1)) + "--sched.patience 3 --sched.cooldown 2"
    options += " --sched.factor 0.8 --sched.warmup 5"
    unbroken = train(tmp_path / "unbroken", options)
    for step in (13, 31, 34, 62):
        train(tmp_path / "broken", options, "--stop-at-step", step, status=75)
    assert train(tmp_path / "broken", options).history() == unbroken.history()


def test_extending_a_run_keeps_a_total_that_was_given(tmp_path):
    options = "--sched.total 60 --sched.name polynomial --sched.end-lr 0.001"
    train(tmp_path, options, steps=60)
    expected = rates_of(
        lambda o: optimization.get_polynomial_decay_schedule_with_warmup(o, 0, 60, lr_end=0.001)
    )
    assert train(tmp_path, options).series("lr") == same(expected)


def test_a_decay_over_an_unknown_length_asks_for_one(tmp_path):
    run = fit(tmp_path, "toy", "--model.stream=true", "--sched.name", "cosine", status=2)
    assert "--sched.total" in run.stderr


@pytest.mark.parametrize(
    "name",
    ["constant", "cosine", "linear", "plateau", "polynomial", "rsqrt", "step --sched.step-size 5"],
)
def test_a_share_of_the_run_is_rounded_up_to_a_count(tmp_path, name):
    share = train(tmp_path / "share", f"--sched.name {name} --sched.warmup 0.11", steps=20)
    count = train(tmp_path / "count", f"--sched.name {name} --sched.warmup 3", steps=20)
    assert share.series("lr") == count.series("lr")


def test_a_share_is_of_the_schedules_own_total_and_resumes(tmp_path):
    options = "--sched.name linear --sched.total 80 --sched.warmup 0.25"
    train(tmp_path, options, "--stop-at-step", 9, status=75)
    expected = rates_of(lambda o: optimization.get_linear_schedule_with_warmup(o, 20, 80))
    assert train(tmp_path, options).series("lr") == same(expected)


@pytest.mark.parametrize(("given", "written"), [("0", "0"), ("1.0", "1"), ("5e-2", "0.05")])
def test_a_whole_warm_up_is_recorded_as_a_whole_number(given, written):
    config = dshost("--print-config", "toy", "--sched.warmup", given).stdout
    assert repr(json.loads(config)["sched.warmup"]) == written


def test_a_warm_up_is_a_count_or_a_share():
    assert "a fraction between 0 and 1" in dshost("toy", "--sched.warmup=1.5", status=2).stderr


def test_a_share_of_an_unknown_length_is_refused(tmp_path):
    run = fit(tmp_path, "toy", "--model.stream=true", "--sched.warmup=0.1", status=2)
    assert "a whole number for --sched.warmup" in run.stderr


def test_polynomial_refuses_an_end_above_its_start(tmp_path):
    run = train(tmp_path, "--sched.name polynomial --sched.end-lr 0.5", status=2)
    assert "--sched.end-lr" in run.stderr


def test_plateau_without_validation_says_that_it_did_nothing(tmp_path):
    run = train(tmp_path, "--sched.name plateau --limit-val-batches 0", steps=3)
    assert "never reported val/loss" in run.stderr
