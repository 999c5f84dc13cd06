"""What is wrong with a run gets one message and status 2, before any plugin code runs."""

import shutil
import struct

import pytest

from harness import BUILD, PLUGINS, TEST_PLUGINS, dshost

TRIPWIRE = TEST_PLUGINS / "host_tripwire.so"


@pytest.fixture
def refuse(tmp_path):
    """Runs in an empty folder, which must stay empty although a tripwire is among the plugins."""
    folder = tmp_path / "cwd"
    folder.mkdir()

    def run(*arguments):
        env = {"TEST_TRIPWIRE": str(folder / "tripped")}
        result = dshost(*arguments, "--plugin", TRIPWIRE, status=2, cwd=folder, env=env)
        assert list(folder.iterdir()) == []
        assert result.stdout == ""
        (message,) = result.stderr.splitlines()
        return message

    return run


def with_header(library, offset, field):
    """Overwrites a field of the dsh_manifest_header."""
    at = library.index(struct.pack("<I", 1) + b"dshost\0\0") + 12 + offset
    return library[:at] + field + library[at + len(field) :]


def test_the_tripwire_trips_once_a_run_is_accepted(tmp_path):
    env = {"TEST_TRIPWIRE": str(tmp_path / "tripped")}
    result = dshost("--plugin", TRIPWIRE, "toy", status=2, cwd=tmp_path, env=env)
    assert "incomplete dsh_plugin" in result.stderr
    assert (tmp_path / "tripped").exists()


@pytest.mark.parametrize("flag", ["--dry-run", "--print-config", "--help"])
def test_previews_load_and_create_nothing(tmp_path, flag):
    env = {"TEST_TRIPWIRE": str(tmp_path / "tripped")}
    assert (
        "host_tripwire" in dshost(flag, "--plugin", TRIPWIRE, "toy", cwd=tmp_path, env=env).stdout
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--plugin dpp toy", "unknown plugin 'dpp'; did you mean ddp?"),
        ("--no-plugin progres toy", "did you mean progress?"),
        ("tyo", "unknown model 'tyo'; did you mean toy?"),
        ("valdate toy", "unknown command 'valdate'; did you mean validate?"),
        ("--max-step 3 toy", "did you mean --max-steps?"),
        ("--dry toy", "did you mean --dry-run?"),
        ("--lr 0.1 toy", "did you mean --optim.lr?"),
        ("--model.dropuot 0.1 toy", "did you mean --model.dropout?"),
        ("--profile.trace-steps 5 toy", "add --plugin profile"),
        ("--optim.momentum 0.9 toy", "add --plugin muon or --plugin sgd"),
        ("--optim.name adamww toy", "did you mean adamw?"),
        ("--precision fp61 toy", "did you mean fp16?"),
        ("--optim.lr 0,1 toy", "--optim.lr: '0,1' has a comma"),
        ("--batch-size -1 toy", "the minimum is 1"),
        ("--devices 0,1 toy", "--devices: '0,1' has a comma; write one whole number"),
        ("--accelerator gpu toy", "unknown accelerator 'gpu'; did you mean cuda?"),
        ("--gradient_clip_val 1 toy", "is unknown; use --clip-norm"),
        ("--seed toy", "--seed: needs a value"),
        ("toy --config", "--config: needs a value"),
        ("--dry-run=yes toy", "dry-run"),
        ("-x toy", "unknown option '-x'"),
        ("--config absent.json toy", "'absent.json': No such file"),
        ("--config /dev/zero toy", "larger than 1 MiB"),
        ("--config . toy", "Is a directory"),
        ("--plugin-dir absent toy", "/absent': No such file"),
        ("--plugin ddp --plugin single toy", "one strategy plugin, but both 'ddp' and 'single'"),
        ("--plugin single --devices 2 toy", "runs one rank"),
        ("--plugin ddp ckpt toy", "each plugin needs its own --plugin"),
        ("--plugin toy toy", "is a model"),
        ("logger", "'logger' is a callback plugin, not a model"),
        ("--seed 1", "no MODEL"),
        ("./absent.so", "No such file"),
        ("--optim.freeze \udcff toy", "not UTF-8"),
    ],
)
def test_a_wrong_command_line(refuse, line, words):
    assert words in refuse(*line.split())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: b"print('hello')\n", "not an ELF shared library"),
        (lambda good: good.replace(b"dshost\0\0", b"nobody\0\0"), "has no manifest"),
        (lambda good: good[:40], "truncated"),
        (lambda good: good[: len(good) // 2], "truncated"),
        (lambda good: good[:-1], "truncated"),
        (lambda good: good[:18] + struct.pack("<H", 22) + good[20:], "another architecture"),
        (lambda good: good.replace(b'"callback"', b'"kallback"'), "'kind' must be model, data"),
        (lambda good: with_header(good, 0, struct.pack("<H", 2)), "built for plugin ABI 2."),
        (lambda good: with_header(good, 2, struct.pack("<H", 999)), "ABI 1.999"),
        (lambda good: with_header(good, 4, bytes([2, 1, 3])), "built with LibTorch 2.1.3"),
    ],
)
def test_a_file_that_is_no_usable_plugin(refuse, tmp_path, damage, words):
    broken = tmp_path / "broken.so"
    broken.write_bytes(damage(TRIPWIRE.read_bytes()))
    for line in [[broken], ["--plugin-dir", tmp_path, "--plugin", "broken", "toy"]]:
        message = refuse(*line)
        assert words in message
        assert str(broken) in message
    assert words in dshost("plugins", "--plugin-dir", tmp_path).stdout
    dshost("--dry-run", "--plugin-dir", tmp_path, "toy")


def test_a_library_without_the_entry_point(tmp_path):
    plugin = tmp_path / "mute.so"
    library = (TEST_PLUGINS / "host_fault.so").read_bytes()
    plugin.write_bytes(library.replace(b"dshost_plugin_v1", b"dshost_plugin_v0"))
    result = dshost("--plugin", plugin, "toy", status=2, cwd=tmp_path)
    assert "does not export dshost_plugin_v1" in result.stderr


def test_a_plugin_whose_dependency_is_missing(tmp_path):
    plugin = tmp_path / "needy.so"
    library = (TEST_PLUGINS / "host_fault.so").read_bytes()
    plugin.write_bytes(library.replace(b"libc.so.6", b"libq.so.6"))
    assert "libq.so.6" in dshost("--plugin", plugin, "toy", status=2, cwd=tmp_path).stderr


def test_a_loaded_libtorch_that_differs_from_the_stamps(tmp_path, monkeypatch):
    (tmp_path / "lib/dshost").mkdir(parents=True)
    plugins = [PLUGINS / f"{name}.so" for name in ["cpu", "single", "adamw", "constant"]]
    for library in [BUILD / "lib/libdshost-core.so", *plugins]:
        restamped = with_header(library.read_bytes(), 4, bytes([2, 1, 3]))
        (tmp_path / library.relative_to(BUILD)).write_bytes(restamped)
    model = tmp_path / "toy.so"
    model.write_bytes(with_header((TEST_PLUGINS / "toy.so").read_bytes(), 4, bytes([2, 1, 3])))
    for folder in [BUILD / "bin", BUILD / "etc", *PLUGINS.glob("carried")]:
        shutil.copytree(folder, tmp_path / folder.relative_to(BUILD), symlinks=True)
    monkeypatch.setattr("harness.DSHOST", tmp_path / "bin/dshost")
    result = dshost(model, status=2, cwd=tmp_path)
    assert f"built with LibTorch 2.1.3, but the LibTorch in {tmp_path}/etc/" in result.stderr
    assert "pip install torch==2.1.3" in result.stderr


def test_a_run_directory_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    result = dshost("--run-dir", tmp_path / "file/run", "toy", status=2)
    assert "cannot write to the run directory" in result.stderr


def test_a_plugins_own_refusal_leaves_no_run_directory(tmp_path):
    line = ["--plugin=host_fault", "--host_fault.how=refuse", "--host_fault.step=0", "toy"]
    assert "bring a kettle" in dshost(*line, status=2, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == []
