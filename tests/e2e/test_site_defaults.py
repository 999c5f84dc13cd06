"""The site's defaults: the lowest layer, which a run keeps once it has begun."""

import json
import re
import shutil

import pytest

from harness import BUILD, PLUGINS, ROOT, TEST_PLUGINS, Run, dshost, fit

SAVING = "plugin: [ckpt]\nckpt: {every: 2, every-epochs: 0, keep: 0, top-k: 0}\n"
RECORD = "site-defaults.json"


class Site:
    def __init__(self, file):
        self.file = file
        self.env = {"DSHOST_SITE_DEFAULTS": str(file)}

    def set(self, text):
        self.file.write_text(text)

    def dshost(self, *arguments, env=None, **options):
        return dshost(*arguments, env=self.env | (env or {}), **options)

    def settings(self, *arguments, **options):
        return json.loads(self.dshost("--print-config", *arguments, "toy", **options).stdout)


@pytest.fixture
def site(tmp_path):
    (tmp_path / "etc").mkdir()
    return Site(tmp_path / "etc/defaults.yaml")


def test_an_installation_reads_its_own_file_unless_the_variable_says_otherwise(
    tmp_path, site, monkeypatch
):
    prefix = tmp_path / "prefix"
    shutil.copytree(BUILD / "bin", prefix / "bin")
    (prefix / "lib").symlink_to(BUILD / "lib")
    (prefix / "etc/dshost").mkdir(parents=True)
    (prefix / "etc/dshost/defaults.yaml").write_text("timeout: 7\n")
    monkeypatch.setattr("harness.DSHOST", prefix / "bin/dshost")
    site.set("timeout: 8\n")
    for variable, timeout in [("", 7), (str(site.file), 8), ("none", 600)]:
        assert site.settings(env={"DSHOST_SITE_DEFAULTS": variable})["timeout"] == timeout
    site.file.unlink()
    assert "DSHOST_SITE_DEFAULTS names" in site.dshost("toy", status=2).stderr


@pytest.mark.parametrize(
    "text", ["", "# threads: 8\n", "ckpt:\n  # every: 5\n", "profile.trace-steps: 5\n"]
)
def test_a_file_that_says_nothing_about_this_run_changes_nothing(site, text):
    site.set(text)
    printed = site.dshost("--print-config", "toy")
    assert (printed.stdout, printed.stderr) == (dshost("--print-config", "toy").stdout, "")


def test_the_shipped_files_examples_work_once_uncommented(site, tmp_path):
    shipped = (ROOT / "packaging/defaults.yaml").read_text()
    site.set(shipped)
    assert site.settings() == json.loads(dshost("--print-config", "toy").stdout)
    active = re.sub(r"^# (?=[a-z.-]+: )", "", shipped, flags=re.MULTILINE)
    site.set(active.replace("/opt/site/dshost-plugins", str(tmp_path)))
    printed = site.dshost("--print-config", "toy")
    assert printed.stderr == ""
    assert json.loads(printed.stdout)["ckpt.keep"] == 2


def test_files_and_flags_win_and_a_dry_run_says_so(site, tmp_path):
    site.set("threads: 3\ntimeout: 3\nckpt.every: 3\nno-plugin: [progress]\n")
    mine = tmp_path / "mine.yaml"
    mine.write_text("timeout: 4\n")
    plan = site.dshost("--dry-run", "--config", mine, "--plugin=ckpt", "--threads=5", "toy").stdout
    rows = [row.split(maxsplit=2) for row in plan.splitlines()]
    assert ["ckpt.every", "3", f"{site.file}:3 (site)"] in rows
    assert ["no-plugin", "progress", f"{site.file}:4 (site)"] in rows
    assert ["plugin", "ckpt", "the command line"] in rows
    assert ["timeout", "4", f"{mine}:1"] in rows
    assert ["threads", "5", "the command line"] in rows


def test_a_user_may_drop_the_sites_plugin_and_bring_back_one_that_it_dropped(site):
    site.set(SAVING + "no-plugin: [progress]\n")
    assert site.settings()["plugin"] == ["ckpt", "logger", "single"]
    chosen = site.settings("--no-plugin=ckpt", "--plugin=progress")
    assert chosen["plugin"] == ["progress", "logger", "single"]
    assert "ckpt.every" not in chosen


def test_a_run_names_the_plugins_that_only_the_site_asked_for(site, tmp_path):
    site.set("plugin: [ckpt, profile, tensorboard]\nno-plugin: [progress]\n")
    run = fit(tmp_path / "run", "--plugin=ckpt", "--max-steps", 1, "toy", env=site.env)
    assert "the site's defaults add profile, tensorboard; --no-plugin" in run.stderr


def test_the_sites_folders_come_after_the_users_and_before_the_installation(site, tmp_path):
    def logger(*folders):
        env = {"DSHOST_PLUGIN_PATH": ":".join(map(str, [*folders, TEST_PLUGINS]))}
        rows = map(str.split, site.dshost("--dry-run", "toy", env=env).stdout.splitlines())
        return next(row[2] for row in rows if row[:2] == ["callback", "logger"])

    for folder in ["ours", "mine"]:
        (tmp_path / folder).mkdir()
        shutil.copy(PLUGINS / "logger.so", tmp_path / folder)
    site.set("plugin-dir: [../ours]\n")
    assert logger() == str(tmp_path / "ours/logger.so")
    assert logger(tmp_path / "mine") == str(tmp_path / "mine/logger.so")
    assert "plugin-dir" not in site.settings()
    assert str(tmp_path / "ours/logger.so") in site.dshost("help", "logger").stdout


def test_a_broken_file_does_not_take_the_help_away(site):
    site.set("threads: '8")
    printed = site.dshost("help", "ckpt")
    assert "--ckpt.every" in printed.stdout
    assert f"{site.file}:1: not valid YAML" in printed.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("threads: '8", "not valid YAML"),
        ("threads: 0", "threads: '0' is too small"),
        ("ckpt.every: 1,000", "ckpt.every: '1,000' has a comma"),
        ("plugin: [./mine.so]", "plugin: './mine.so' is a path"),
        ("accelerator: /mine.so", "accelerator: '/mine.so' is a path"),
        ("plugin: [ddp]", "plugin: 'ddp' is for each run to choose"),
        ("plugin: [early-stop]", "plugin: 'early-stop' is for each run to choose"),
        ("early_stop.patience: 1", "early_stop.patience is for each run to choose"),
        ("no-plugin: [slurm]", "no-plugin: without 'slurm', a requeued job would not find"),
        *(
            (f"{key}: 1", f"{key} is for each run to choose")
            for key in ["seed", "max_steps", "devices", "run-dir", "resume", "model", "model.data"]
        ),
    ],
)
def test_a_broken_file_names_itself_and_a_way_round(site, text, words):
    site.set(f"# ours\n{text}\n")
    stderr = site.dshost("--dry-run", "toy", status=2).stderr
    assert f"{site.file}:2: {words}" in stderr
    assert "not in your command" in stderr
    assert "DSHOST_SITE_DEFAULTS=none" in stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("thread: 8", "did you mean threads?"),
        ("ckpt.evry: 8", "did you mean ckpt.every?"),
        ("plugin: [absent]", "'absent' is not installed"),
        ("plugin-dir: [/absent]", "No such file"),
        ("accelerator: tpu", "no accelerator 'tpu'"),
    ],
)
def test_what_this_machine_lacks_is_only_a_warning(site, text, words):
    site.set(text)
    printed = site.dshost("--print-config", "toy")
    assert f"{site.file}:1: this site default is ignored" in printed.stderr
    assert words in printed.stderr
    assert printed.stdout == dshost("--print-config", "toy").stdout


def test_a_resumed_run_keeps_the_defaults_that_it_began_with(site, tmp_path):
    site.set(SAVING)
    line = ["--max-steps", 8, "--ckpt.mode", "max", "toy"]
    before = fit(tmp_path / "run", "--stop-at-step", 4, *line, env=site.env, status=75).config
    site.set("timeout: 9\nckpt.keep: 1\nplugin: [tensorboard]\n")
    saved = tmp_path / "run/config.json"
    assert site.settings("--config", saved) == before | {"run-dir": str(tmp_path / "run")}

    run = fit(tmp_path / "run", *line, env=site.env)
    assert run.config == before
    assert run.checkpoints == [2, 4, 6, 8]
    assert "have changed since this run began" in run.stderr
    assert site.settings("--run-dir", tmp_path / "new")["timeout"] == 9


def test_a_requeued_job_finds_its_directory_and_gains_no_new_default(site, tmp_path):
    site.set("")
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1"}
    line = ["--max-steps", 4, "toy"]
    site.dshost("--stop-at-step", 2, *line, cwd=tmp_path, env=job, status=75)
    (directory,) = tmp_path.glob("runs/toy/7-*")
    before = Run(directory).config
    site.set(SAVING + "threads: 7\n")
    site.dshost(*line, cwd=tmp_path, env=job | {"SLURM_RESTART_COUNT": "1"})
    assert list(tmp_path.glob("runs/toy/*")) == [directory]
    assert (Run(directory).config, Run(directory).summary["step"]) == (before, 4)


def test_a_run_directory_cannot_say_where_code_comes_from_or_data_goes(site, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    (run / "model.safetensors").touch()
    shutil.copy(PLUGINS / "ckpt.so", run)
    record = {"plugin": ["ckpt"], "plugin-dir": ["."], "ckpt.mirror": "/theirs", "ckpt.keep": "9"}
    (run / RECORD).write_text(json.dumps(record))
    site.set("ckpt.mirror: moved\n")
    plan = site.dshost("--dry-run", "--run-dir", run, "toy").stdout
    rows = [row.split() for row in plan.splitlines()]
    assert ["callback", "ckpt", str(PLUGINS / "ckpt.so")] in rows
    assert ["ckpt.keep", "9", f"{run / RECORD}:1", "(site)"] in rows
    assert ["ckpt.mirror", str(tmp_path / "etc/moved"), f"{site.file}:1", "(site)"] in rows

    (run / RECORD).write_text('{"plugin": ["./ckpt.so"]}')
    stderr = site.dshost("--dry-run", "--run-dir", run, "toy", status=2).stderr
    assert f"{run / RECORD}:1: plugin: './ckpt.so' is a path" in stderr


def test_a_start_that_came_to_nothing_keeps_nothing(site, tmp_path):
    site.set(SAVING)
    line = ["--max-steps", 1, "toy"]
    site.dshost("--ckpt.best-only", *line, cwd=tmp_path, status=2)
    assert not (tmp_path / "runs").exists()
    fit(tmp_path / "run", "--init-from", "./absent", *line, env=site.env, status=2)
    site.set("")
    assert fit(tmp_path / "run", *line, env=site.env).config["ckpt.every"] == 0
    assert not (tmp_path / "run" / RECORD).exists()
