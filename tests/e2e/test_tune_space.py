"""Space files and command lines as people write them, checked before any trial starts."""

import json
import re

import pytest

from dshost.tune.check import check_space
from dshost.tune.command import Command
from dshost.tune.errors import UsageError
from dshost.tune.options import parse_options
from dshost.tune.space import Choice, Integers, Range, read_space
from dshost.tune.storage import StorageUrl
from harness import DSHOST, TEST_PLUGINS

CLEAN = '{\n"optim.lr": {"loguniform": [0.0001, 0.1]},\n"max-steps": {"int": [10, 30, 10]}\n}\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("0.0001", "1e-4").replace("30", "3e1").encode(),
        CLEAN.replace("0.0001", '"1e-4"').encode(),
        CLEAN.replace("max-steps", "max_steps").replace("optim", "--optim").encode(),
        CLEAN.replace("loguniform", "log-uniform").replace("int", "integer").encode(),
        CLEAN.replace("{\n", '{ // the "rate\n /* and\n more */').encode(),
        b'{"max-steps": {"int": [10, 30, 10]}, "optim": {"lr": {"loguniform": [1e-4, 1e-1]}}}',
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    (tmp_path / "space.json").write_bytes(saved)
    assert list(read_space(tmp_path / "space.json").items()) == [
        ("max-steps", Integers(range(10, 31, 10))),
        ("optim.lr", Range(1e-4, 0.1, log=True)),
    ]


@pytest.mark.parametrize("name", ["space.yaml", "space.YML", "space"])
def test_yaml_keeps_the_values_that_pyyaml_would_misread(tmp_path, name):
    text = """# rates
optim:
  lr: {loguniform: [1e-4, 1e-1]}
max_steps:
  int: [10, 3e1, 10]
a:
  choice: [no, 010, 1:30, '1.10', 3e-4, 2, True, ~, "", "null", 's3://b/*x*/']
"""
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_space(tmp_path / name) == {
        "a": Choice(("no", "010", "1:30", "1.10", 3e-4, 2, True, None, "", "null", "s3://b/*x*/")),
        "max-steps": Integers(range(10, 31, 10)),
        "optim.lr": Range(1e-4, 0.1, log=True),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: {int: [0, 1]}\na: {int: [0, 2]}", ": 'a' is given twice"),
        ("a: &x {int: [0, 1]}\nb: *x", ":2: a space file has no aliases or tags"),
        ("a: !!python/tuple [1]", ":1: a space file has no aliases or tags"),
        ("a:\n\tint: [0, 1]", ":2: not valid YAML"),
        ("a: {int: [0, 1]}\n---\nb: {int: [0, 1]}", ":2: not valid YAML"),
        ("a: \x01", ": not valid YAML"),
        ("# nothing", " must hold an object of options"),
    ],
)
def test_a_faulty_yaml_file_gets_its_place_and_the_cause(tmp_path, text, cause):
    file = tmp_path / "space.yaml"
    file.write_text(text)
    with pytest.raises(UsageError, match=f"^{re.escape(f'{file}{cause}')}"):
        read_space(file)


def test_what_looks_like_a_comment_in_a_choice_stays_text(tmp_path):
    choices = ["s3://bucket/*x*/", 'a\\"//b']
    (tmp_path / "space.json").write_text(json.dumps({"a": {"choice": choices}}))
    assert read_space(tmp_path / "space.json") == {"a": Choice(tuple(choices))}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": {"uniform": [1, 0]}}', "'a' has its bounds reversed; write [0, 1]"),
        ('{"a": {"uniform": [1, 1]}}', "'a' has equal bounds"),
        ('{"a": {"uniform": [0, 1, 2]}}', "'a' needs two numbers"),
        ('{"a": {"uniform": [0, Infinity]}}', "'a' has Infinity where a finite number"),
        ('{"a": {"uniform": ["0,5", 1]}}', "'a' has \"0,5\" where a finite number"),
        ('{"a": {"loguniform": [0, 1]}}', "'a' is loguniform, so its bounds must be above 0"),
        ('{"a": {"int": [0.5, 2]}}', "'a' is \"int\", so it needs whole numbers"),
        ('{"a": {"int": [16, 32, 64]}}', "'a' cannot get from 16 to 32 in steps of 64"),
        ('{"a": {"choice": []}}', "'a' has 0 choices"),
        ('{"a": {"choice": [0.1, 1e-1]}}', "'a' has the choice 0.1 twice"),
        ('{"a": {"choice": [[1]]}}', "'a' can choose among numbers, text"),
        ('{"a": {"choice": ["\\u0000"]}}', "which no command line can carry"),
        ('{"a": {"choice": "ab"}}', "'a' needs a list"),
        ('{"a": {"unifrom": [0, 1]}}', "'a' has the unknown distribution 'unifrom'; did you mean"),
        ('{"a": [1, 2]}', "'a' needs exactly one of"),
        ('{"a": {"int": [0, 1], "int": [0, 2]}}', "'a' needs exactly one of"),
        ('{"a": {"int": [0, 1]}, "a": {"int": [0, 2]}}', "'a' is given twice"),
        ('{"a-b": {"int": [0, 1]}, "a_b": {"int": [0, 2]}}', "'a_b' is given twice"),
        ('{"a=b": {"int": [0, 1]}}', "'a=b' is not an option's name"),
        ('/* x\n*/ {"a": {"int": [0, 1]},}', "line 2"),
        ("{}", "must hold an object of options"),
        ("", "is not valid JSON"),
        ('{"caf\xe9": 1}', "is not UTF-8"),
        pytest.param("[" * 100_000, "is nested too deeply", id="deep"),
        pytest.param(" " * (1 << 20) + "{}", "is larger than 1 MiB", id="large"),
    ],
)
def test_a_faulty_file_gets_its_name_the_key_and_the_cause(tmp_path, text, cause):
    file = tmp_path / "space.json"
    file.write_bytes(text.encode("latin-1"))
    with pytest.raises(UsageError, match=f"^{re.escape(str(file))}.*{re.escape(cause)}"):
        read_space(file)


@pytest.fixture(autouse=True)
def find_test_plugins(monkeypatch):
    monkeypatch.setenv("DSHOST_PLUGIN_PATH", str(TEST_PLUGINS))


def check(folder, space, *arguments):
    file = folder / "space.json"
    file.write_text(json.dumps(space))
    command = Command.parse([str(DSHOST), "fit", *arguments])
    return check_space(read_space(file), file, command)


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ({"optim.lrr": {"choice": [1]}}, r"'optim.lrr'.* did you mean .*optim.lr\b"),
        ({"optim.lr": {"uniform": [-1, 1]}}, "'optim.lr'.* too small"),
        ({"optim.layer-decay": {"uniform": [0.5, 2]}}, "'optim.layer-decay' cannot be '2.0'"),
        ({"batch-size": {"uniform": [16, 128]}}, "'batch-size' takes only whole numbers"),
        ({"model.norm": {"choice": ["none", "locl"]}}, "'model.norm' cannot be 'locl'"),
        ({"optim.name": {"choice": ["adamw", "sgdd"]}}, "'optim.name' cannot be 'sgdd'"),
        (
            {"optim.name": {"choice": ["sgd", "adamw"]}, "optim.momentum": {"uniform": [0, 0.9]}},
            "'optim.name' cannot be 'adamw'.*optim.momentum",
        ),
        ({"optim.freeze": {"choice": ["input.*", None]}}, "'optim.freeze' is a text option"),
        ({"run-dir": {"choice": ["a"]}}, "'run-dir' cannot be searched"),
        ({"host_fault.token": {"choice": ["a"]}}, "'host-fault.token' cannot be searched"),
    ],
)
def test_a_space_is_checked_against_the_manifests(tmp_path, space, cause):
    with pytest.raises(UsageError, match=f"space.json: {cause}"):
        check(tmp_path, space, "toy", "--plugin", "host_fault")


def test_a_space_may_unset_a_number_and_supply_a_required_option(tmp_path):
    space = {"clip-norm": {"choice": [None, 1]}, "gate.step": {"int": [3, 4]}}
    settings = check(tmp_path, space, "toy", "--clip-norm=5", "--plugin=gate", "--gate.folder=.")
    assert (settings["clip-norm"], settings["gate.step"]) == (None, 3)


def test_a_user_who_configures_the_sites_ckpt_keeps_those_rules(tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("plugin: [ckpt]\n")
    (tmp_path / "mine.yaml").write_text("ckpt.keep: 5\n")
    monkeypatch.setenv("DSHOST_SITE_DEFAULTS", str(tmp_path / "site.yaml"))
    command = Command.parse([str(DSHOST), "--config", str(tmp_path / "mine.yaml"), "toy"])
    assert command.for_trials(command.resolve_own({})).resolve({})["ckpt.keep"] == 5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["toy", "--max-stepz", "1"], "dshost refuses its arguments: .*max-stepz"),
        (["toy", "--run_dir=x"], "leave --run-dir out"),
        (["toy", "--max-time", "1h"], "leave --max-time out"),
        (["test", "toy"], "a search trains"),
        ([], "give dshost's arguments after one --"),
    ],
)
def test_a_fault_of_the_command_is_not_blamed_on_the_space(tmp_path, arguments, cause):
    with pytest.raises(UsageError, match=f"^{cause}"):
        check(tmp_path, {"seed": {"int": [0, 1]}}, *arguments)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "--trials N"),
        (["--trials", "0"], "not a whole number in 1"),
        (["--trials", "2", "--keep", "0"], "not a whole number in 1"),
        (["--trials", "2", "--gpu-free", "90"], "from 0 to 1"),
        (["--trials", "2", "--metric", "val/accuracy"], "say --mode max or min"),
        (["--trials", "2", "--max-steps", "5"], "'--max-steps'; dshost's own arguments go after"),
    ],
)
def test_a_faulty_option_is_named(words, cause):
    with pytest.raises(UsageError, match=cause):
        parse_options(["--space", "s", "--dir", "d", *words, "--", "toy"])


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:p%40s/w#d@db:5432/x", "postgresql://me:***@db:5432/x"),
        (
            "postgresql://db:5432/x?user=me&password=p@w",
            "postgresql://db:5432/x?user=me&password=***",
        ),
        ("mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dpw", "mssql+pyodbc:///?odbc_connect=***"),
        ("mysql://me@db:3306/x", "mysql://me@db:3306/x"),
        ("sqlite:////data/a:b@c.db", "sqlite:////data/a:b@c.db"),
    ],
)
def test_a_storage_url_is_shown_without_its_password(url, shown):
    assert str(StorageUrl(url)) == shown
