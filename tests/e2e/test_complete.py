"""`dshost complete` offers what may come next, from manifests alone."""

import shlex

import pytest

from harness import TEST_PLUGINS, dshost


def complete(line, **options):
    """A space at the end begins a new word."""
    words = shlex.split(line) + ([""] if line.endswith(" ") else [])
    result = dshost("complete", *words, **options)
    assert result.stderr == ""
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("val", ["validate"]),
        ("c", ["check", "ckpt", "compare"]),
        ("runs --s", ["--sort", "--state"]),
        ("runs --state f", ["failed", "finished"]),
        ("status ", []),
        ("compare a b --", ["--json"]),
        ("fit fas", ["fashion_mnist"]),
        ("--recompute fas", ["fashion_mnist"]),
        ("--dry-run fas", ["fashion_mnist"]),
        ("--max-s", ["--max-steps"]),
        ("--print", ["--print-config"]),
        ("--plugin zero", ["zero1", "zero2", "zero3"]),
        ("--plugin fashion", []),
        ("--no-plugin prog", ["progress"]),
        ("help early", ["early-stop"]),
        ("--precision ", ["bf16", "fp16", "fp32"]),
        ("--precision=f", ["--precision=fp16", "--precision=fp32"]),
        ("--recompute=", ["--recompute=false", "--recompute=true"]),
        ("--profile.", []),
        ("--ckpt.ke", ["--ckpt.keep"]),
        ("--plugin ckpt --ckpt.mo", ["--ckpt.mode", "--ckpt.monitor"]),
        ("--plugin ckpt --ckpt.mode ", ["max", "min"]),
        ("--plugin fsdp --sharded.sta", ["--sharded.stage"]),
        ("--no-plugin progress --progress.", []),
        ("fashion_mnist --model.", ["--model.arch", "--model.data", "--model.dropout"]),
        ("--model.arch ", ["cnn", "mlp"]),
        ("--optim.name s", ["sgd"]),
        ("--optim.mom", []),
        ("--optim.name sgd --optim.mom", ["--optim.momentum"]),
        ("ckpt ", ["diff", "export", "inspect", "verify"]),
        ("ckpt diff ", []),
        ("new ", ["callback", "classifier", "cpp-callback", "model", "strategy"]),
        ("new model ", []),
        ("plugins --", ["--json", "--kind", "--plugin-dir"]),
        ("plugins --kind s", ["schedule", "strategy"]),
        ("check ddp --only agree", ["agreement", "agreement-ranks"]),
        ("check ckpt --ckpt.ke", ["--ckpt.keep"]),
        ("check toy --model.val", ["--model.val-samples"]),
        ("--config ", []),
        ("--config absent.yaml --max-s", []),
        ("-x --plugin ", []),
    ],
)
def test_candidates(line, expected):
    assert complete(line) == expected


def test_default_plugins_offer_their_options():
    assert complete("--progress.")


def test_a_config_file_names_plugins_too(tmp_path):
    (tmp_path / "run.json").write_text('{"plugin": ["profile"]}')
    assert complete("--config run.json --profile.ma", cwd=tmp_path) == ["--profile.max-events"]


def test_a_plugin_given_by_path_is_read_and_not_run():
    line = f"--plugin {TEST_PLUGINS / 'flawed.so'} --flawed.flaw crashes-in-create --flawed."
    assert complete(line, env={"DSHOST_PLUGIN_PATH": ""}) == ["--flawed.flaw"]


def test_the_general_help_leaves_it_out():
    assert "dshost complete" not in dshost("--help").stdout
