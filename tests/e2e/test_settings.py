"""Config files as people and their tools write them, and the examples of the reference."""

import csv
import json

import pytest
import yaml

from harness import dshost, fit
from manual import follow

HYPERPARAMETERS = {
    "model": "toy",
    "plugin": ["sgd", "ckpt"],
    "max_steps": 4,
    "max_epochs": None,
    "optim.lr": 1e-05,
    "data.shuffle": False,
    "ckpt.monitor": 'no, "010"; é: #1 ' + "and so on " * 10 + "end",
    "ckpt.mode": "max",
}
FLAGS = [
    *(
        "--plugin",
        "sgd",
        "--plugin",
        "ckpt",
        "--ckpt.mode=max",
        "--max-steps",
        4,
        "--max-epochs",
        "none",
    ),
    *("--optim.lr", "0.00001", "--data.shuffle", "false"),
    *("--ckpt.monitor", HYPERPARAMETERS["ckpt.monitor"], "toy"),
]


def settings(*arguments, **options):
    return json.loads(dshost("--print-config", *arguments, **options).stdout)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("encoding", "dialect"),
    [
        ("utf-8", {}),
        ("utf-8-sig", {"delimiter": ";"}),
        ("utf-8", {"delimiter": "\t", "quoting": csv.QUOTE_ALL}),
    ],
)
def test_a_table_gives_what_flags_give(tmp_path, encoding, dialect):
    with (tmp_path / "hparams.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([("key", "value"), *HYPERPARAMETERS.items()])
    assert settings("--config", file.name) == settings(*FLAGS)


@pytest.mark.parametrize(
    "style", [{}, {"default_flow_style": True}, {"canonical": True}, {"allow_unicode": True}]
)
def test_pyyamls_output_gives_what_flags_give(tmp_path, style):
    config = write(tmp_path / "hparams.yaml", yaml.dump(HYPERPARAMETERS, **style))
    assert settings("--config", config) == settings(*FLAGS)


@pytest.mark.slow
def test_lightnings_files_give_what_flags_give(tmp_path):
    saving = pytest.importorskip("lightning.pytorch.core.saving")
    saving.save_hparams_to_tags_csv(tmp_path / "meta_tags.csv", HYPERPARAMETERS)
    saving.save_hparams_to_yaml(tmp_path / "hparams.yaml", dict(HYPERPARAMETERS))
    for name in ["meta_tags.csv", "hparams.yaml"]:
        assert settings("--config", tmp_path / name) == settings(*FLAGS)


def test_printed_settings_are_yaml_too(tmp_path):
    printed = dshost("--print-config", *FLAGS).stdout
    assert settings("--config", write(tmp_path / "c.yaml", printed)) == json.loads(printed)


def test_files_of_any_format_are_layered_and_a_dry_run_says_which_won(tmp_path):
    base = write(tmp_path / "base.yaml", "seed: 1\nlog_every: 1\nval_every: 1\nplugin: [ckpt]\n")
    more = write(tmp_path / "more.json", '{"log-every": 2,\n"val-every": 2, "timeout": 2}')
    last = write(tmp_path / "last.csv", "timeout,3\nckpt.every,3\n")
    line = ["--config", base, "--config", more, "--config", last, "--ckpt.every", 4, "toy"]
    rows = [row.split(maxsplit=2) for row in dshost("--dry-run", *line).stdout.splitlines()]
    for row in [
        ["plugin", "ckpt", f"{base}:4"],
        ["seed", "1", f"{base}:1"],
        ["val-every", "2", f"{more}:2"],
        ["timeout", "3", f"{last}:1"],
        ["ckpt.every", "4", "the command line"],
    ]:
        assert row in rows


def test_paths_may_have_spaces_accents_and_a_tilde(tmp_path):
    folder = tmp_path / "mes réglages (2)"
    config = write(folder / "été.yaml", "run_dir: sortie à moi\ninit_from: ~/poids 1\n")
    found = settings("--config", config, "toy", cwd="/", env={"HOME": "/home/é", "LC_ALL": "C"})
    assert found["run-dir"] == str(folder / "sortie à moi")
    assert found["init-from"] == "/home/é/poids 1"


def test_a_folder_whose_name_looks_like_a_variable_can_still_be_resumed(tmp_path):
    run = fit(tmp_path / "$run", "--max-steps", 1, "toy")
    printed = dshost("--print-config", "--config", run.directory / "config.json").stdout
    again = settings("--config", write(tmp_path / "again.json", printed))
    assert again["run-dir"] == str(run.directory)


def test_a_files_no_plugin_warns_of_a_slip_but_not_of_another_machines_plugin(tmp_path):
    config = write(tmp_path / "c.yaml", "no-plugin: [earlystop, elsewhere]\n")
    (warning,) = dshost("--print-config", "--config", config, "toy").stderr.splitlines()
    assert f"{config}:1: no-plugin: there is no plugin 'earlystop'" in warning
    assert "did you mean early-stop?" in warning


def test_an_empty_section_is_harmless_for_a_plugin_of_the_run(tmp_path):
    config = write(tmp_path / "c.yaml", "optim:\n  # lr: 1\nprofile:\n")
    job = ["--plugin=profile", "toy"]
    assert settings("--config", config, *job) == settings(*job)
    assert "add --plugin profile" in dshost("--config", config, "toy", status=2).stderr


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("c.yaml", "seed: 1\noptim:\n  lr: 0,5", ":3: optim.lr: '0,5' has a comma"),
        ("c.yaml", "\nbatch_size: 0", ":2: batch_size: '0' is too small; the minimum is 1"),
        (
            "c.yaml",
            "\nmax_step: 1",
            ":2: the option 'max_step' is unknown; did you mean max-steps?",
        ),
        ("c.yaml", "\nplugin: [ckp]", ":2: unknown plugin 'ckp'; did you mean ckpt?"),
        ("c.yaml", "\noptim.name: adamww", ":2: unknown optimizer 'adamww'"),
        ("c.yaml", "\nplugin-dir: $X", ":2: plugin-dir: '$X' is not expanded"),
        ("c.yaml", "optim:\n\u00a0\u00a0lr: 1", r":2: the option '\u00a0\u00a0lr' is unknown"),
        ("c.csv", "key;value\noptim.lr;0,5", ":2: optim.lr: '0,5' has a comma"),
        ("c.csv", "seed,99999999999999999999", ":1: seed: '99999999999999999999' is not a whole"),
        ("c.csv", "key,value,Value\nseed,1,x", ":1: several columns are named 'value'"),
        ("c.csv", "lr,0.1", ":1: the option 'lr' is unknown; did you mean optim.lr?"),
    ],
)
def test_an_error_gives_file_line_key_and_cause(tmp_path, name, text, words):
    config = write(tmp_path / name, text)
    assert f"{config}{words}" in dshost("--config", config, "toy", status=2).stderr


def test_the_manuals_examples_print_what_it_says(tmp_path):
    assert follow("docs/reference/settings.md", tmp_path)
