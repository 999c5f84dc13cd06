"""Plugins that publish other weights than they train: `ema`, and the example of local SGD."""

import copy
import subprocess
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from harness import BUILD, ROOT, Run, dshost, fingerprint, fit
from twins import Toy, assert_same_weights, in_order, initialised, weights

STEPS = 11
RUN = ["toy", "--model.norm=local", f"--max-steps={STEPS}", "--plugin=ckpt", "--val-every=4"]
RUN += ["--global-batch-size=8", "--optim.name=sgd", "--optim.lr=0.1", "--optim.momentum=0.9"]
LOCAL_SGD = ["--plugin=local_sgd", "--local_sgd.every=3", "--devices=2"]
EMA = ["--plugin=ema", "--ema.decay=0.8"]
SHARDED = ["--plugin=sharded", "--devices=2"]
# In step 5, the ranks of local SGD are two steps apart.
STOP = ["--stop-at-step=5"]


@pytest.fixture(scope="module")
def initial(tmp_path_factory):
    return initialised(Toy(norm=True), tmp_path_factory.mktemp("toy"), "toy", "--model.norm=local")


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


def step(module, optimizer, keys):
    optimizer.zero_grad()
    module.loss(keys).backward()
    optimizer.step()


def validation_loss(state):
    module = Toy(norm=True).eval()
    module.load_state_dict(state)
    return module.loss(torch.arange(43), train=False).item()


def mean_of(modules):
    states = [module.state_dict() for module in modules]
    return {
        name: sum(state[name] for state in states) / len(states)
        if first.is_floating_point()
        else first.clone()
        for name, first in states[0].items()
    }


def keys_by_step(run, rank):
    keys = defaultdict(list)
    for line in (run.directory / f"keys-{rank}").read_text().splitlines():
        _, number, key = map(int, line.split())
        keys[number + 1].append(key)
    return keys


def saved_weights(run, name):
    target = run.directory / "exported.safetensors"
    dshost("ckpt", "export", run.directory / "checkpoints" / name, target)
    return load_file(target)


def assert_publishes(run, expected):
    """`expected` has the weights that each step stands for."""
    losses = [validation_loss(expected[number]) for number in (4, 8, STEPS)]
    assert run.series("val/loss") == pytest.approx(losses, abs=1e-5)
    assert_same_weights(weights(run), expected[STEPS])
    best = int((run.directory / "checkpoints" / "best").resolve().name[5:])
    assert_same_weights(saved_weights(run, "best"), expected[best])


def assert_resumes_exactly(directory, unbroken, *arguments):
    fit(directory, *arguments, *STOP, status=75)
    resumed = fit(directory, *arguments)
    assert fingerprint(resumed)[:2] == fingerprint(unbroken)[:2]
    dshost("ckpt", "diff", directory, unbroken.directory)


def test_local_sgd_follows_pytorch_and_resumes_exactly_between_averagings(tmp_path, initial):
    arguments = [*RUN, *LOCAL_SGD, "--model.trace"]
    run = fit(tmp_path / "unbroken", *arguments)

    modules = [copy.deepcopy(initial) for _ in range(2)]
    optimizers = [sgd(module) for module in modules]
    keys = [keys_by_step(run, rank) for rank in range(2)]
    expected = {}
    for number in range(1, STEPS + 1):
        for module, optimizer, own in zip(modules, optimizers, keys, strict=True):
            step(module, optimizer, torch.tensor(own[number]))
        expected[number] = mean_of(modules)
        for module in modules if number % 3 == 0 else []:
            module.load_state_dict(expected[number])

    assert not torch.allclose(modules[0].input.weight, modules[1].input.weight, atol=1e-3)
    assert_publishes(run, expected)
    assert_resumes_exactly(tmp_path / "resumed", run, *arguments)


def moving_averages(initial, averages_at=lambda number: True, **how):
    module = copy.deepcopy(initial)
    optimizer = sgd(module)
    average = AveragedModel(module, **how or {"multi_avg_fn": get_ema_multi_avg_fn(0.8)})
    expected = {}
    for number, keys in enumerate(in_order(320, 8, STEPS), 1):
        step(module, optimizer, keys)
        if averages_at(number):
            average.update_parameters(module)
        published = average.module if average.n_averaged else module
        expected[number] = copy.deepcopy(published.state_dict())
    return expected, module.state_dict()


# Synchronised, so that batch norm does not depend on the number of ranks.
AVERAGED = [*RUN, *EMA, "--model.norm=sync", "--data.shuffle=false"]


@pytest.mark.parametrize(
    "strategy",
    [
        [*SHARDED, "--sharded.stage=3"],
        pytest.param([], marks=pytest.mark.slow),
        pytest.param(["--plugin=ddp", "--devices=2"], marks=pytest.mark.slow),
        pytest.param([*SHARDED, "--sharded.stage=1"], marks=pytest.mark.slow),
        pytest.param([*SHARDED, "--check-steps=late"], marks=pytest.mark.slow),
    ],
    ids=lambda strategy: " ".join(strategy) or "single",
)
def test_the_moving_average_follows_pytorch_and_resumes_exactly(tmp_path, initial, strategy):
    run = fit(tmp_path / "unbroken", *AVERAGED, *strategy)
    assert_publishes(run, moving_averages(initial)[0])
    assert_resumes_exactly(tmp_path / "resumed", run, *AVERAGED, *strategy)


def warming_up(mean, current, updates):
    """Integers, such as batch norm's count, are not averaged."""
    decay = min(0.3, (1 + updates.item()) / (10 + updates.item()))
    return mean.lerp(current, 1 - decay) if mean.is_floating_point() else current


@pytest.mark.parametrize(
    "strategy", [[], pytest.param(SHARDED, marks=pytest.mark.slow)], ids=["single", "sharded"]
)
def test_a_late_sparse_average_of_buffers_too_warms_up_as_in_pytorch(tmp_path, initial, strategy):
    arguments = [*AVERAGED, *strategy, "--ema.start-step=5", "--ema.every=2", "--ema.decay=0.3"]
    arguments += ["--ema.warmup", "--ema.buffers"]
    run = fit(tmp_path / "unbroken", *arguments)
    expected, trained = moving_averages(
        initial, lambda number: number in (5, 6, 8, 10), avg_fn=warming_up, use_buffers=True
    )
    counts = {name: value for name, value in trained.items() if not value.is_floating_point()}
    expected[STEPS] |= counts
    assert_publishes(run, expected)

    for stop in (3, 7):
        fit(tmp_path / "resumed", *arguments, f"--stop-at-step={stop}", status=75)
    assert fingerprint(fit(tmp_path / "resumed", *arguments))[:2] == fingerprint(run)[:2]


def test_an_invariant_average_keeps_every_bit_across_a_change_of_ranks(tmp_path):
    arguments = [*RUN, *EMA, "--model.norm=none", "--invariant", "--batch-size=2"]
    alone = fit(tmp_path / "alone", *arguments)
    fit(tmp_path / "changed", *arguments, "--plugin=sharded", "--devices=3", *STOP, status=75)
    assert fit(tmp_path / "changed", *arguments).weights_hash == alone.weights_hash


def test_an_average_that_is_mostly_its_first_weights_or_never_began_is_pointed_out(tmp_path):
    assert "99% of the average" in fit(tmp_path / "short", *RUN, "--plugin=ema").stderr
    late = fit(tmp_path / "late", *RUN, "--plugin=ema", "--ema.start-step=12")
    assert "not averaged" in late.stderr


def test_a_sharded_average_resumes_on_one_rank_beside_the_trained_weights(tmp_path, initial):
    fit(tmp_path, *AVERAGED, *SHARDED, *STOP, status=75)
    run = fit(tmp_path, *AVERAGED)
    expected, trained = moving_averages(initial)
    assert_publishes(run, expected)
    parameters = {name: trained[name] for name, _ in initial.named_parameters()}
    assert_same_weights(load_file(tmp_path / "checkpoints/last/training.safetensors"), parameters)


def test_a_resume_that_forgets_them_is_refused(tmp_path):
    fit(tmp_path, *RUN, *LOCAL_SGD, *EMA, *STOP, status=75)
    refused = fit(tmp_path, *RUN, "--devices=2", status=2)
    assert 'plugins that alter the result: ["ema","local_sgd"] -> []' in refused.stderr


def test_validate_takes_the_result_once_the_average_is_dropped_at_the_last_step(tmp_path):
    averaged = fit(tmp_path, *RUN, *EMA).weights_hash
    trained = fit(tmp_path, *RUN, "--resume=last", "--allow-changes").weights_hash
    fit(tmp_path, "validate", "toy", "--model.norm=local")
    [summary] = tmp_path.glob("validate*/**/summary.json")
    assert Run(summary.parent).weights_hash == trained != averaged


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ema", "local_sgd"])
def test_it_conforms(name):
    dshost("check", name, timeout=900)


@pytest.mark.slow
def test_an_average_leaves_training_as_it_was(tmp_path):
    arguments = [*RUN, *SHARDED, "--model.dropout=0.2", "--model.extras", "--log-every=1"]
    plain = fit(tmp_path / "plain", *arguments)
    fit(tmp_path / "averaged", *arguments, *EMA, *STOP, status=75)
    dropped = fit(tmp_path / "averaged", *arguments, "--allow-changes")
    assert dropped.series("train/loss") == plain.series("train/loss")
    assert dropped.weights_hash == plain.weights_hash


@pytest.mark.slow
def test_both_together_resume_exactly_on_three_ranks_with_uneven_work(tmp_path):
    arguments = [*RUN, *LOCAL_SGD, *EMA, "--devices=3", "--model.extras", "--model.dropout=0.2"]
    arguments += ["--model.norm=none", "--model.samples=33", "--clip-norm=0.5"]
    run = fit(tmp_path / "unbroken", *arguments)
    assert_resumes_exactly(tmp_path / "resumed", run, *arguments)
    assert_same_weights(saved_weights(run, "last"), weights(run), tolerance=0)


@pytest.mark.slow
def test_another_strategy_goes_on_from_the_first_of_the_ranks_that_diverged(tmp_path):
    fit(tmp_path, *RUN, *LOCAL_SGD, *STOP, status=75)
    first = load_file(tmp_path / "checkpoints/last/training.safetensors")
    run = fit(tmp_path, *RUN, "--max-steps=5", "--allow-changes")
    assert_same_weights(weights(run), first, tolerance=0)


@pytest.mark.slow
def test_the_examples_build_on_their_own_against_the_installed_files(tmp_path):
    prefix, source, build = tmp_path / "prefix", tmp_path / "examples", tmp_path / "build"
    for command in (
        ["cmake", "--install", BUILD, "--prefix", prefix],
        ["cmake", "-E", "copy_directory", ROOT / "plugin_api" / "examples", source],
        ["cmake", "-S", source, "-B", build, f"-Ddshost_ROOT={prefix}"],
        ["cmake", "--build", build, "--target", "local_sgd_plugin"],
    ):
        subprocess.run(command, check=True)
    plugins = ["--plugin", build / "local_sgd.so", "--plugin", "ema"]
    options = ["--local_sgd.every=3", "--ema.decay=0.8", "--devices=2"]
    outside = fit(tmp_path / "outside", *RUN, *plugins, *options)
    assert outside.weights_hash == fit(tmp_path / "inside", *RUN, *LOCAL_SGD, *EMA).weights_hash
