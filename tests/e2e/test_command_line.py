"""Listing, help, plugin search, config files and the choice of hardware."""

import json
import re
import shutil

import pytest

from harness import BUILD, PLUGINS, ROOT, TEST_PLUGINS, dshost, fit


def settings(*arguments, **options):
    return json.loads(dshost("--print-config", *arguments, **options).stdout)


def path_of(name, *arguments, **options):
    plugins = json.loads(dshost("plugins", "--json", *arguments, **options).stdout)
    (path,) = [plugin["path"] for plugin in plugins if plugin["name"] == name]
    return path


def gpus(count=None):
    driver = {"LD_LIBRARY_PATH": str(TEST_PLUGINS / "mock-driver")}
    return driver if count is None else driver | {"TEST_GPUS": str(count)}


def test_version_names_the_abi_and_libtorch():
    pattern = r"dshost [\d.]+ \(plugin ABI 1\.\d+, LibTorch 2\.\d+\.\d+, (CUDA [\d.]+|no CUDA)\)\n"
    assert re.fullmatch(pattern, dshost("--version").stdout)


def test_plugins_are_filtered_by_name_and_kind():
    strategies = json.loads(dshost("plugins", "--kind", "strategy", "--json").stdout)
    assert {"single", "ddp"} <= {plugin["name"] for plugin in strategies}
    assert {plugin["kind"] for plugin in strategies} == {"strategy"}
    assert dshost("plugins", "fashion").stdout.split()[:2] == ["fashion_mnist", "model"]
    assert "did you mean model?" in dshost("plugins", "--kind", "models", status=2).stderr


def test_help_lists_options_from_the_manifests():
    assert "--max-restarts N" in dshost("help").stdout
    assert "--ckpt.every N" in dshost("help", "ckpt").stdout
    assert "--optim.momentum X" in dshost("help", "sgd").stdout
    assert "--model.norm none|local|sync" in dshost("toy", "--help").stdout


@pytest.mark.parametrize("name", ["new", "rerun", "pack", "status", "check"])
def test_a_command_has_its_own_help(name):
    text = dshost(name, "--help").stdout
    assert f"Usage:\n  dshost {name} " in text
    assert dshost("help", name).stdout == text


def test_the_help_of_new_describes_every_template():
    kinds = {folder.name for folder in (ROOT / "host/new/templates").iterdir()}
    assert set(re.findall(r"^  (\S+)  +a ", dshost("new", "--help").stdout, re.M)) == kinds


def test_help_explains_an_option_or_a_group_of_them():
    def options(topic):
        return re.findall(r"^  --(\S+)", dshost("help", topic).stdout, re.M)

    assert options("optim.lr") == options("--optim.lr") == ["optim.lr"]
    assert options("max_steps") == ["max-steps"]
    assert {"optim.lr", "optim.beta1"} < set(options("optim"))
    assert "sgd (optimizer):\n  --optim.momentum X" in dshost("help", "optim.momentum").stdout
    assert "did you mean optim.lr" in dshost("help", "optim.lrr", status=2).stderr


def test_the_plugin_wandb_points_to_its_command():
    assert "`dshost-wandb RUN`" in dshost("toy", "--plugin=wandb", status=2).stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mistake_that_the_ranks_find_is_one_plain_message(ranks, tmp_path):
    line = ["toy", "--plugin=tensors", "--tensors.dir=/no/such/folder", f"--devices={ranks}"]
    (message,) = dshost(*line, status=2, cwd=tmp_path).stderr.splitlines()
    assert message.startswith("dshost: error: /no/such/folder is not a folder")


def test_the_first_folder_with_a_name_wins(tmp_path):
    for folder in ["flag", "variable"]:
        (tmp_path / folder).mkdir()
        shutil.copy(PLUGINS / "logger.so", tmp_path / folder / "renamed.so")
    env = {"DSHOST_PLUGIN_PATH": f"{tmp_path}/absent:{tmp_path}/variable"}
    flag = ["--plugin-dir", tmp_path / "flag"]
    assert path_of("logger", env=env) == str(tmp_path / "variable/renamed.so")
    assert path_of("logger", *flag, env=env) == str(tmp_path / "flag/renamed.so")


def test_the_working_directory_is_never_searched(tmp_path):
    shutil.copy(PLUGINS / "logger.so", tmp_path)
    found = path_of("logger", cwd=tmp_path, env={"DSHOST_PLUGIN_PATH": "::"})
    assert found == str(PLUGINS / "logger.so")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model.stream toy", True),
        ("toy --model.stream", True),
        ("--model.stream true toy", True),
        ("--model.stream --seed 1 toy", True),
        ("--model.stream false toy", False),
        ("fit --model.stream=false toy", False),
    ],
)
def test_a_switch_may_stand_alone_or_take_a_value(line, expected):
    assert settings(*line.split())["model.stream"] is expected


def test_text_stays_as_it_was_typed():
    for text in ["none", "007", "", "-x", "a b=c,é"]:
        assert settings("--optim.freeze", text, "toy")["optim.freeze"] == text


def test_paths_in_a_config_are_relative_to_it(tmp_path):
    shutil.copy(TEST_PLUGINS / "toy.so", tmp_path / "mine.so")
    config = tmp_path / "config.json"
    config.write_text('{"model": "mine.so", "run_dir": "out/"}')
    resolved = settings("--config", config, cwd="/")
    assert resolved["model"] == str(tmp_path / "mine.so")
    assert resolved["run-dir"] == str(tmp_path / "out")


def test_a_configs_error_gives_file_key_and_cause(tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"optim": {"lr": -1}}')
    result = dshost("--config", config, "toy", status=2)
    assert f"{config}:1: optim.lr: '-1' is too small" in result.stderr


def test_a_runs_config_repeats_it(tmp_path):
    line = ["--plugin=sgd", "--no-plugin=progress", "--seed=5", "--resume=never", "--max-steps=4"]
    first = fit(tmp_path / "first", *line, TEST_PLUGINS / "toy.so")
    saved = first.directory / "config.json"
    assert "resume" not in first.config
    assert settings("--config", saved) == first.config | {"run-dir": str(first.directory)}
    assert fit(tmp_path / "second", "--config", saved).weights_hash == first.weights_hash


def test_dry_run_prints_the_plan(tmp_path):
    plan = dshost("--dry-run", "--devices", 3, "--threads", 5, "toy", cwd=tmp_path).stdout
    rows = [line.split() for line in plan.splitlines()]
    assert ["strategy", "ddp", str(PLUGINS / "ddp.so")] in rows
    assert ["ranks", "3"] in rows
    assert ["threads", "5", "per", "rank"] in rows
    assert f"{tmp_path}/runs/toy/" in plan


def test_ckpt_is_a_command_as_the_first_word(tmp_path):
    run = fit(tmp_path, "--plugin", "ckpt", "--max-steps", 2, "toy")
    dshost("ckpt", "verify", run.directory / "checkpoints/last")
    assert "verify" in dshost("ckpt", "verfiy", tmp_path, status=2).stderr


@pytest.mark.skipif(not (PLUGINS / "cuda.so").exists(), reason="this LibTorch has no CUDA")
def test_gpus_decide_the_accelerator_and_the_ranks():
    chosen = settings("--plugin", "ddp", "toy", env=gpus(3))
    assert (chosen["accelerator"], chosen["devices"]) == ("cuda", 3)
    assert settings("toy", env=gpus(0))["accelerator"] == "cpu"
    assert "no GPU" in dshost("--accelerator", "cuda", "toy", status=2, env=gpus(0)).stderr
    assert "shows 3 GPUs" in dshost("--devices", 4, "toy", status=2, env=gpus(3)).stderr
    assert settings("--devices", 4, "--cuda.share", "toy", env=gpus(3))["devices"] == 4


def test_the_driver_is_asked_in_another_process_and_only_if_need_be():
    assert "CUDA driver crashed" in dshost("--dry-run", "toy", status=1, env=gpus()).stderr
    assert settings("--accelerator", "cpu", "toy", env=gpus())["accelerator"] == "cpu"


def test_a_broken_driver_is_not_taken_for_a_machine_without_gpus():
    for error in (802, 803, 999):
        refused = dshost("--dry-run", "toy", status=1, env=gpus(-error))
        assert f"the CUDA driver fails with error {error}" in refused.stderr
    stub_library = gpus(-34)
    assert settings("toy", env=stub_library)["accelerator"] == "cpu"


def test_a_gpu_without_the_cuda_plugin_is_not_passed_over(tmp_path, monkeypatch):
    for folder in ["bin", "lib"]:
        shutil.copytree(BUILD / folder, tmp_path / folder, ignore=shutil.ignore_patterns("cuda.so"))
    monkeypatch.setattr("harness.DSHOST", tmp_path / "bin/dshost")
    assert "a GPU but no cuda plugin" in dshost("--dry-run", "toy", env=gpus(1), status=2).stderr
    dshost("--dry-run", "--accelerator=cpu", "toy", env=gpus(1))
