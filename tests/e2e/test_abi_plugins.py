"""Plugins made for ABI 1.0 and its SDK, from sources and headers that never change, still work."""

import hashlib
import json
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import BUILD, ROOT, Run, dshost, fit
from twins import assert_same_weights, weights

FROZEN = ROOT / "tests" / "abi" / "v1.0"


def compile_c(source, target, *flags, include=FROZEN / "include"):
    line = ["cc", "-std=c11", "-shared", "-fPIC", "-Werror", "-I", include, *flags]
    subprocess.run([*line, source, "-o", target], check=True)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    for source in FROZEN.glob("plugins/*.c"):
        compile_c(source, folder / f"{source.stem}.so")
    return ["--plugin-dir", folder]


def notes(directory, plugin, rank=0):
    return (directory / f"{plugin}-{rank}.txt").read_text().splitlines()


def numbers(lines, label):
    return [[float(x) for x in line.split()[1:]] for line in lines if line.startswith(label)]


def test_nothing_frozen_has_been_edited():
    listed = dict(reversed(line.split()) for line in (FROZEN / "SHA256SUMS").open())
    files = [path for path in FROZEN.glob("*/**/*") if path.is_file()]
    assert listed == {
        str(path.relative_to(FROZEN)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    }


@pytest.fixture(scope="module")
def watched(tmp_path_factory, built):
    """Four steps on two ranks that shard the weights, with a stop after the second."""
    directory = tmp_path_factory.mktemp("watched")
    arguments = ["toy", *built, "--devices=2", "--batch-size=4", "--max-steps=4", "--seed=7"]
    arguments += [f"--plugin={p}" for p in ("fsdp", "loud-witness", "scales", "album", "ramp")]
    arguments += ["--sched.name=countdown", "--log-every=1", "--sanity-batches=1"]
    arguments.append("--no-plugin=ckpt")  # the witness manages the checkpoints
    stopped = fit(directory, *arguments, "--stop-at-step=2", status=75)
    fit(directory, *arguments)
    fit(directory, *arguments)  # finds it finished
    return stopped


def step(number):
    events = ["STEP_START", "AFTER_BACKWARD 0", "BEFORE_UPDATE 0"]
    return [*events, f"STEP_END {number} {8 * number}", "METRICS 0 0"]


def validation(flags):
    return ["PUBLISH", f"EVAL_START 1 {flags}", f"EVAL_BATCH 1/{flags >> 1}", "EVAL_END"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_listener_gets_every_event_in_the_promised_order(watched, rank):
    own = 1 - rank
    expected = [f"restore {{ {own} {own}", "RUN_START 0", "options LOUD 120 0 4"]
    expected += [f"run 0 {rank}/2 {rank}/2 7 cpu 3 4 0", "unknown 1 0", "error 1 1", "sum 3"]
    expected += [*validation(2), "EPOCH_START", *step(1), "SAVE 1 1", "PUBLISH"]
    expected += [*step(2), "SAVE 2 9", "PUBLISH", "PUBLISH", "RUN_END 8 -1", "destroy"]
    expected += [f"restore {{ {own} 0", f"LOAD 2 {100 + rank} 1 1", "RUN_START 16"]
    expected += [*step(3), *validation(0), "METRICS 1 3", "EPOCH_END 1", "EPOCH_START"]
    expected += [*step(4), *validation(0), "METRICS 1 4", "PUBLISH", "RUN_END 0 4"]
    expected += ["kept 2 /step-00000002"] * own
    expected += ["destroy", f"restore {{ {own} 0", "catch_up", "destroy"]
    lines = notes(watched.directory, "witness", rank)
    assert [line for line in lines if not line.startswith("local")] == expected


def test_a_callback_logs_keeps_files_and_manages_checkpoints(watched):
    lines = notes(watched.directory, "witness")
    spans = ("data", "forward", "backward", "wait", "update", "validation", "checkpoint")
    local = {"COMMITTED 1", "COMMITTED 2", *(f"SPAN {name} 1" for name in spans)}
    assert {line.removeprefix("local ") for line in lines if line.startswith("local")} == local
    assert "a witness is present" in watched.stderr
    assert watched.series("seen") == [3, 4]
    assert (watched.directory / "checkpoints/witnessed/files/witness.txt").read_text() == "sworn"


def test_a_callback_reads_publishes_saves_and_exchanges_weights(watched):
    lines = notes(watched.directory, "scales")
    assert lines[0] == "weights 6 16 0 2688"
    assert "mail hello" in lines
    assert len({gradient for [gradient] in numbers(lines, "gradient")} - {0}) == 4

    saved = watched.directory / "checkpoints" / "step-00000002"
    dshost("ckpt", "export", saved, watched.directory / "saved.safetensors")
    total = load_file(watched.directory / "saved.safetensors")["hidden.weight"].sum().item()
    for label, copies in {"slices": 1, "summed": 4, "broadcast": 3}.items():
        assert numbers(lines, label) == [[pytest.approx(copies * total, abs=1e-4)]]
    assert torch.equal(weights(watched)["hidden.bias"], weights(watched)["input.bias"])


def test_a_callback_that_publishes_cannot_be_dropped_though_it_has_no_options(tmp_path, built):
    arguments = ["toy", *built, "--max-steps=2"]
    fit(tmp_path, *arguments, "--plugin=scales", "--stop-at-step=1", status=75)
    refused = fit(tmp_path, *arguments, status=2)
    assert 'plugins that alter the result: ["scales"] -> []' in refused.stderr


def test_state_that_lacks_a_rank_s_slice_fails_the_save_and_not_the_resume(tmp_path):
    source = (FROZEN / "plugins" / "scales.c").read_text()
    source = source.replace("if (tensor) TRY(state->", "if (tensor && run->rank == 0) TRY(state->")
    (tmp_path / "scales.c").write_text(source)
    compile_c(tmp_path / "scales.c", tmp_path / "scales.so", "-I", FROZEN / "plugins")

    arguments = ["toy", "--plugin", tmp_path / "scales.so", "--plugin=sharded", "--devices=2"]
    run = fit(tmp_path / "run", *arguments, "--max-steps=2", "--stop-at-step=1", status=1)
    assert "the state 'scales/slice' for its slice of 'hidden.weight'" in run.stderr
    assert run.checkpoints == []


def test_media_reaches_a_sink(watched):
    assert notes(watched.directory, "album")[:6] == [
        "words hello",
        "picture image/png 3x2x1",
        "sound RIFF 2 3 8000",
        "spread 64 6 3 0.5 2",
        "number 0 0 0.5",
        "number 1 0 1.5",
    ]


def test_a_schedule_sets_the_rate_and_data_is_prepared_once_a_node(watched):
    assert watched.series("lr") == pytest.approx([0.04, 0.03, 0.02, 0.01])
    assert "prepare" in notes(watched.directory, "ramp")
    assert "prepare" not in notes(watched.directory, "ramp", rank=1)


def test_an_optimizer_an_accelerator_and_a_scheduler_serve_a_run(tmp_path, built):
    arguments = ["toy", *built, "--accelerator=bare", "--optim.name=idle", "--max-steps=2"]
    result = dshost(*arguments, "--plugin=profile", "--check-steps=late", cwd=tmp_path)
    [directory] = tmp_path.glob("runs/toy/job-7*")
    run = Run(directory)
    assert run.summary["conditions"]["rounding"]["kernels"] == "whatever LibTorch has"
    assert "synchronize" in notes(directory, "bare")
    assert "(--check-steps now), which this optimizer needs" in result.stderr

    total = pytest.approx(sum(w.sum().item() for w in weights(run).values()), abs=1e-4)
    for number, update in enumerate(numbers(notes(directory, "idle"), "update"), 1):
        assert update.pop(6) != 0  # the gradients
        assert update == [number, 1, 0.01, 6, 0, total, 0]
    assert number == 2


def test_a_strategy_places_the_weights_that_are_validated(tmp_path, built, watched):
    arguments = ["validate", "toy", *built, "--plugin=ramp", "--plugin=whole"]
    fit(tmp_path, *arguments, "--init-from", watched.directory / "model.safetensors")
    [summary] = tmp_path.rglob("summary.json")
    loss = Run(summary.parent).summary["metrics"]["val/loss"]
    assert loss == pytest.approx(watched.series("val/loss")[-1], abs=1e-5)
    lines = notes(summary.parent, "whole")
    assert lines[:4] == ["unit 0 2", "hidden.weight -1", "hidden.bias -1", "unit -1 4"]
    assert lines[8:] == [*(f"written {i}" for i in range(6)), "cross 0 1", "cross 0 1", "destroy"]


def test_a_model_predicts(tmp_path, built):
    fit(tmp_path, "predict", "echo", *built, "--resume=never")
    [summary] = tmp_path.rglob("summary.json")
    folder = summary.parent
    assert notes(folder, "echo") == ["step 3 0 0 3", "step 3 0 0 2", "destroy"]
    assert Run(folder).summary["metrics"] == {"predict/key": 102}
    assert load_file(folder / "predictions.safetensors")["y"].tolist() == [0, 1, 2, 3, 0]
    words = [json.loads(line)["word"] for line in (folder / "predictions.jsonl").open()]
    assert words == ["zero", "one", "two", "three", "four"]


def test_an_error_gives_its_status_and_is_announced(tmp_path, built):
    run = fit(tmp_path, "toy", *built, "--plugin=witness", "--witness.fail-at=1", status=2)
    assert "told to fail" in run.stderr
    assert notes(tmp_path, "witness")[-1] == "local FAILURE told to fail"


def test_a_plugin_from_later_headers_loads_only_if_it_can_do_without_them(tmp_path):
    later = shutil.copytree(FROZEN / "include", tmp_path / "include")
    for header, old, new in [
        ("plugin.h", "ABI_MINOR 0", "ABI_MINOR 9"),
        ("schedule.h", "} dsh_schedule;", "char more[4096]; } dsh_schedule;"),
        ("schedule.h", "(dsh_schedule, rate)", "(dsh_schedule, more)"),
    ]:
        path = later / "dshost" / header
        path.write_text(path.read_text().replace(old, new))
    source, plugin = FROZEN / "plugins" / "countdown.c", tmp_path / "countdown.so"
    arguments = ["toy", "--sched.name", plugin, "--max-steps=2", "--log-every=1"]

    compile_c(source, plugin, include=later)
    assert "plugin ABI 1.9" in fit(tmp_path / "run", *arguments, status=2).stderr
    compile_c(source, plugin, "-DDSH_MINIMUM_ABI_MINOR=0", include=later)
    assert fit(tmp_path / "run", *arguments).series("lr") == pytest.approx([0.02, 0.01])


@pytest.mark.slow
def test_sources_written_for_the_first_sdk_compile_against_today_s_and_run(tmp_path):
    build = tmp_path / "build"
    subprocess.run(
        ["cmake", "-S", FROZEN / "sdk", "-B", build, f"-Ddshost_ROOT={BUILD}"], check=True
    )
    subprocess.run(["cmake", "--build", build], check=True)

    x = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    for split in ("train", "val"):
        save_file({"x": x, "y": x.sum(1)}, tmp_path / f"{split}.safetensors")

    def train(directory, find):
        arguments = [find("regression"), "--model.inputs=3", "--tensors.dir", tmp_path]
        arguments += [f"--plugin={find(name)}" for name in ("local_sgd", "ema", "early-stop")]
        arguments += ["--optim.name", find("sgd"), "--optim.momentum=0.9", "--optim.lr=0.01"]
        arguments += ["--sched.name", find("linear"), "--devices=2", "--batch-size=4"]
        arguments += ["--ema.decay=0.5", "--early-stop.min-delta=100", "--max-steps=100"]
        fit(directory, *arguments, "--stop-at-step=13", status=75)
        return fit(directory, *arguments)

    old = train(tmp_path / "old", lambda name: build / f"{name}.so")
    new = train(tmp_path / "new", lambda name: name)
    assert (old.summary["step"], old.summary["stopped_early"]) == (32, True)
    assert old.series("val/loss")[-1] < old.series("val/loss")[0] / 2
    assert_same_weights(weights(old), weights(new))
