"""`dshost check` passes sound plugins, and each of its checks catches the flaw that it is for."""

import json
import re
import signal
import subprocess

import numpy as np
import pytest

from harness import BUILD, PLUGINS, ROOT, TEST_PLUGINS, command, dshost, environment, wait_until

slow = pytest.mark.slow


def check(plugin, *options, status=0, **more):
    """Each check's verdict and words."""
    printed = dshost("check", plugin, *options, status=status, timeout=1800, **more).stdout
    lines = re.findall(r"^(ok|FAILED|skipped) +(\S+) +(.*(?:\n .*)*)", printed, re.MULTILINE)
    return {name: (verdict, words) for verdict, name, words in lines}


def having(verdict, report):
    return [name for name, (given, _) in report.items() if given == verdict]


def compile_flawed(folder, *flags):
    source = ROOT / "tests" / "plugins" / "flawed" / "flawed.c"
    output = folder / "flawed.so"
    line = ["cc", "-shared", "-fPIC", f"-I{BUILD / 'include'}", source, "-o", output, *flags]
    subprocess.run(line, check=True)
    return output


def manifest(**keys):
    text = json.dumps({"name": "flawed", "kind": "callback", "help": "Some"} | keys)
    return f"-DMANIFEST={json.dumps(text)}"


WITHOUT_RUNS = [f"--only={name}" for name in ("manifest", "exports", "libtorch", "load", "entry")]
LIBTORCH = BUILD / "etc" / "dshost" / "libtorch" / "lib"


@pytest.mark.parametrize(
    ("flags", "name", "words"),
    [
        (["-DNO_MANIFEST"], "manifest", "it has no manifest"),
        ([manifest(hepl="")], "manifest", "did you mean help"),
        ([manifest(options=[{"name": "x", "type": "int"}])], "manifest", "--flawed.x"),
        ([manifest(name="test", kind="model")], "manifest", "is a command"),
        ([manifest(kind="model", defaults={"optim.rl": 1})], "manifest", "did you mean optim.lr"),
        (["-DNO_ENTRY"], "exports", "does not export dshost_plugin_v1"),
        (["-DLEAKS"], "exports", "steps_seen"),
        (["-Wl,--no-as-needed", f"-L{LIBTORCH}", "-lc10"], "libtorch", "links libc10.so"),
        (["-DIMPORTS=nowhere"], "load", "undefined symbol: nowhere"),
        (["-DIMPORTS=cbrt"], "load", "none of its libraries defines cbrt"),
        (["-DON_LOAD=abort()"], "load", "SIGABRT"),
        (["-DON_LOAD=exit(0)"], "load", "exited with status 0"),
        (["-DENTRY_SIZE=8"], "entry", "incomplete"),
        (["-DENTRY_SIZE=800"], "entry", "size as 800"),
    ],
)
def test_a_flaw_of_the_file_is_caught(tmp_path, flags, name, words):
    report = check(compile_flawed(tmp_path, *flags), *WITHOUT_RUNS, status=1)
    assert having("FAILED", report)[0] == name
    assert words in report[name][1]


def test_the_same_file_without_a_flaw_passes(tmp_path):
    plugin = compile_flawed(tmp_path, "-DIMPORTS=cbrt", "-lm", "-s")
    assert len(having("ok", check(plugin, *WITHOUT_RUNS))) == len(WITHOUT_RUNS)


def test_only_a_plugin_from_later_headers_may_have_longer_tables(tmp_path):
    options = ["--only=entry", "--only=interfaces", "--flawed.flaw=wrong-size"]
    assert having("FAILED", check(compile_flawed(tmp_path), *options, status=1)) == ["interfaces"]

    header = (BUILD / "include/dshost/manifest.h").read_text()
    later = re.sub(r"(DSH_LIBTORCH_STAMP), \w+}", r"\1, DSH_ABI_MINOR + 1}", header)
    (tmp_path / "later.h").write_text(later)
    plugin = compile_flawed(tmp_path, "-include", tmp_path / "later.h", "-DENTRY_SIZE=800")
    assert having("ok", check(plugin, *options)) == ["entry", "interfaces"]


def test_a_models_wrong_defaults_are_its_manifests_fault(tmp_path):
    plugin = compile_flawed(tmp_path, manifest(kind="model", defaults={"batch-size": 0}))
    report = check(plugin, status=1)
    assert having("FAILED", report) == ["manifest"]
    assert "batch-size" in report["manifest"][1]


def test_a_hang_is_reported(tmp_path):
    plugin = compile_flawed(tmp_path, "-DON_LOAD=pause()")
    report = check(plugin, "--only", "load", "--time-limit", 0.2, status=1)
    assert "hung" in report["load"][1]


@pytest.mark.parametrize(
    ("flaw", "name", "words"),
    [
        ("crashes-in-create", "create", "SIGABRT"),
        pytest.param("refuses", "create", "not today", marks=slow),
        ("compares-prefixes", "interfaces", "unknown id dshost.callback/10"),
        pytest.param("offers-nothing", "interfaces", "not offer dshost.callback/1", marks=slow),
        pytest.param("lacks-a-function", "interfaces", "lacks on_event", marks=slow),
        pytest.param("wrong-size", "interfaces", "size as 4096", marks=slow),
        pytest.param("crashes-on-unknown-ids", "interfaces", "did not return", marks=slow),
        pytest.param("crashes-in-step", "lifecycle", "in plugin 'flawed'", marks=slow),
        ("crashes-in-destroy", "lifecycle", "SIGABRT"),
        pytest.param("counts-by-pid", "repeat", "step 1: metric count", marks=slow),
        ("loads-nothing", "state", "step 8: tensor ranks/0/flawed/count"),
        pytest.param("crashes-in-load", "state", "on resuming", marks=slow),
        pytest.param("saves-nothing", "resume", "step 8: metric count: 8 -> 1", marks=slow),
        pytest.param("shares-own-state", "resume-ranks", "step 8: metric count", marks=slow),
    ],
)
def test_a_flaw_in_a_run_fails_its_own_check_alone(flaw, name, words):
    report = check("flawed", "--flawed.flaw", flaw, status=1)
    assert having("FAILED", report) == [name]
    assert words in report[name][1]
    assert "fix: " in report[name][1]
    assert all(f"{name} must pass" in report[later][1] for later in having("skipped", report))


@slow
def test_what_is_meant_to_vary_can_be_ignored():
    options = ["--flawed.flaw=counts-by-pid", "--only=repeat", "--ignore=count"]
    assert having("ok", check("flawed", *options)) == ["repeat"]


@slow
def test_a_run_too_short_to_stop_proves_no_resume():
    report = check("flawed", "--flawed.flaw=ends-the-run", "--only=resume")
    assert having("skipped", report) == ["resume"]


@slow
@pytest.mark.parametrize(
    ("flaw", "name"), [("draws-on-pid", "repeat"), ("counts-batches", "resume")]
)
def test_a_flawed_model_is_caught(flaw, name):
    options = ["--model.inner", TEST_PLUGINS / "my_model.so", "--model.flaw", flaw]
    assert having("FAILED", check("flawed_model", *options, status=1)) == [name]


@pytest.mark.parametrize(
    ("flaw", "name", "words"),
    [
        ("forgets-to-accumulate", "agreement", "first gradient's norm"),
        pytest.param("negates-a-gradient", "agreement", "first gradient differs", marks=slow),
        pytest.param("slacks-under-adamw", "agreement", "AdamW's losses", marks=slow),
        pytest.param("keeps-gradients", "agreement", "SGD's weights", marks=slow),
        pytest.param("loses-rank-1", "agreement-ranks", "differs-from-single", marks=slow),
    ],
)
def test_a_flawed_strategy_is_caught(flaw, name, words):
    report = check(
        "flawed_strategy",
        f"--flawed_strategy.inner={TEST_PLUGINS / 'my_strategy.so'}",
        f"--flawed_strategy.flaw={flaw}",
        *["--only=agreement", "--only=agreement-ranks"],
        status=1,
    )
    assert having("FAILED", report) == [name]
    assert words in report[name][1]


def test_a_strategy_that_differs_by_design_is_skipped_with_its_reason(tmp_path):
    keys = {"kind": "strategy", "differs-from-single": "ranks meet on Sundays"}
    report = check(compile_flawed(tmp_path, manifest(**keys)), "--only=agreement-ranks")
    assert report["agreement-ranks"][0] == "skipped"
    assert "ranks meet on Sundays" in report["agreement-ranks"][1]


def test_the_callback_template_passes_within_a_job_and_leaves_nothing(tmp_path):
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "RANK": "1", "WORLD_SIZE": "4"}
    report = check("my_callback", cwd=tmp_path, env=job | {"TMPDIR": str(tmp_path)})
    assert having("ok", report) == list(report)
    assert "count" in report["state"][1]
    assert list(report)[-1] == "resume-ranks"
    assert not list(tmp_path.iterdir())


def test_a_sites_folders_are_searched_but_its_plugins_stay_out_of_the_runs(tmp_path):
    site = {"plugin-dir": [str(TEST_PLUGINS)], "plugin": ["flawed"], "flawed.flaw": "refuses"}
    (tmp_path / "site.yaml").write_text(json.dumps(site))
    variables = {"DSHOST_SITE_DEFAULTS": str(tmp_path / "site.yaml"), "DSHOST_PLUGIN_PATH": ""}
    assert having("ok", check("my_callback", "--only=lifecycle", env=variables)) == ["lifecycle"]
    # A plugin that is given by its path finds its companions there too.
    options = [PLUGINS / "sgd.so", "--plugin=my_callback", "--only=lifecycle"]
    assert having("ok", check(*options, env=variables)) == ["lifecycle"]


def test_a_users_folder_comes_before_that_of_the_plugin_under_check(tmp_path):
    compile_flawed(tmp_path, manifest(name="logger", options=[{"name": "mine", "type": "bool"}]))
    options = ["--plugin-dir", tmp_path, "--logger.mine=true", "--only=create", "--skip=create"]
    assert having("skipped", check("sgd", *options)) == ["create"]


@slow
@pytest.mark.parametrize(
    "line",
    [
        "ddp",
        "zero1",
        "zero3",
        "cpu",
        "sgd --optim.momentum 0.9",
        "plateau --sched.patience 0",
        "ckpt",
        "logger",
        "early-stop --subject toy",
        "tensorboard",
        "fashion_mnist",
        "my_model",
    ],
)
def test_a_shipped_plugin_passes(line):
    report = check(*line.split())
    assert having("ok", report) == list(report)


@slow
def test_a_strategy_of_one_rank_is_not_tried_on_two():
    assert having("skipped", check("single")) == ["resume-ranks", "agreement-ranks"]


@slow
def test_a_data_plugin_is_checked_with_tensors_of_any_name(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "train").mkdir()
    np.save(tmp_path / "train" / "pixels.npy", random.integers(0, 255, (30, 3, 5), np.uint8))
    np.save(tmp_path / "train" / "price.npy", random.normal(size=30))
    report = check("tensors", "--tensors.dir", tmp_path)
    assert having("ok", report) == list(report)


def test_every_shipped_file_passes_the_checks_that_load_nothing():
    for plugin in [*PLUGINS.glob("*.so"), TEST_PLUGINS / "gan.so"]:
        assert len(having("ok", check(plugin, *WITHOUT_RUNS[:3]))) == 3


def test_the_help_names_the_very_checks_that_are_made():
    names = re.findall(r"[a-z-]+", dshost("check", "--help").stdout.split("CHECK  ")[-1])
    names = [name for name in names if name not in ("is", "or")]
    report = check("ddp", *(f"--skip={name}" for name in names))
    assert having("skipped", report) == list(report) == names


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no PLUGIN"),
        ("./absent.so", "no file './absent.so'"),
        ("flawd", "did you mean flawed"),
        ("flawed toy", "--subject"),
        ("toy --subject toy", "is itself a model"),
        ("flawed --only resum", "did you mean resume"),
        ("flawed --only agreement", "for strategies"),
        ("flawed --flawed.flow x", "flawed.flaw"),
        ("flawed_strategy", "is required"),
        ("flawed --run-dir here", "leave out --run-dir"),
        ("flawed --max-steps 1", "--max-steps"),
        ("flawed --time-limit soon", "--time-limit"),
        ("flawed --keep .", "needs a new folder"),
    ],
)
def test_bad_usage_is_refused_before_any_check(tmp_path, line, words):
    result = dshost("check", *line.split(), status=2, cwd=tmp_path)
    assert words in result.stderr
    assert result.stdout == ""
    assert not list(tmp_path.iterdir())


def test_a_config_file_does_not_decide_where_the_runs_start_and_stop(tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("resume: never\nstop-at-step: 2\nmax-time: 0.001\n")
    assert having("ok", check("my_callback", "--config", config, "--only=resume")) == ["resume"]


@slow
def test_runs_can_be_longer_and_kept(tmp_path):
    check("flawed", "--only=state", "--max-steps=20", "--keep", tmp_path / "kept")
    assert "resuming from" in (tmp_path / "kept/resumed/logs/rank-0.log").read_text()
    assert json.loads((tmp_path / "kept/resumed/summary.json").read_text())["step"] == 20


def test_a_signal_ends_the_check_and_removes_its_runs(tmp_path):
    with subprocess.Popen(
        command("check", "flawed", "--flawed.flaw=hangs-in-create", "--only=create"),
        env=environment(TMPDIR=str(tmp_path)),
    ) as process:
        wait_until(lambda: list(tmp_path.glob("*/unbroken/logs/rank-0.log")))
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())
