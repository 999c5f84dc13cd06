"""dshost-wandb through W&B's own client, offline, read back from the file that it would sync."""

import html
import json
import math
import signal
import struct
import subprocess

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from harness import BUILD, environment, fit, wait_until
from processes import finish, launched, send
from searches import RATES, TOY, Gate, search, searching
from services import files_holding

BASE = ["toy", "--max-steps", 12, "--val-every", 4, "--log-every", 1]
ODD = '=../a "b",\\c/é損*'
API_KEY = "0123456789abcdef" * 2 + "01234567"


class OfflineRun:
    """The one offline run of a directory. Its file is a LevelDB log of protobuf records."""

    BLOCK, HEADER = 32768, 7

    def __init__(self, directory):
        (self.file,) = directory.glob("wandb/offline-run-*/*.wandb")
        self.rows, self.config, self.summary = [], {}, {}
        for record in self._records():
            kind = record.WhichOneof("record_type")
            if kind == "run":
                self.run = record.run
            elif kind == "exit":
                self.exit_code = record.exit.exit_code
            elif kind == "history":
                self.rows.append(self._values(record.history.item))
            elif kind in ("config", "summary"):
                getattr(self, kind).update(self._values(getattr(record, kind).update))

    def _records(self):
        data, at, parts = self.file.read_bytes(), self.HEADER, b""
        while at + self.HEADER <= len(data):
            if (left := -at % self.BLOCK) < self.HEADER:
                at += left
            _, length, part = struct.unpack_from("<IHB", data, at)
            at += self.HEADER + length
            parts += data[at - length : at]
            if part in (1, 4):  # whole, or the last of several
                yield Record.FromString(parts)
                parts = b""

    @staticmethod
    def _values(items):
        values = {}
        for item in items:
            *parents, key = item.nested_key or [item.key]
            target = values
            for parent in parents:
                target = target.setdefault(parent, {})
            target[key] = json.loads(item.value_json)
        return values

    def history(self):
        def is_kept(name):
            return not name.startswith(("_", "time/"))

        return [{k: v for k, v in row.items() if is_kept(k)} for row in self.rows if "epoch" in row]

    def series(self, name):
        return {row["step"]: row[name] for row in self.rows if name in row}

    def media(self, value):
        return self.file.parent / "files" / value["path"]


@pytest.fixture
def follow(tmp_path):
    """Starts dshost-wandb, which can reach nothing and has none of the user's own settings."""
    env = {k: v for k, v in environment().items() if not k.startswith("WANDB_")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": API_KEY}
    env |= {f"WANDB_{part}_DIR": str(tmp_path / "home") for part in ("CONFIG", "CACHE", "DATA")}
    env |= {"WANDB_X_SERVICE_WAIT": "600", "WANDB_INIT_TIMEOUT": "600"}
    started = []

    def start(*arguments):
        command = [BUILD / "bin" / "dshost-wandb", *arguments]
        started.append(
            subprocess.Popen(command, env=env, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def ledger_length(directory):
    return sum(len(path.read_text().splitlines()) for path in directory.glob("wandb/*.ledger"))


def test_a_finished_run_arrives_whole_and_once(tmp_path, follow):
    scores = ["--plugin", "scripted", "--scripted.name", ODD, "--scripted.scores", "1.5,nan,3"]
    text = "<script>=1+1</script> é"
    media = ["--plugin", "gallery", "--gallery.every", 6, "--gallery.text", text]
    run = fit(tmp_path / "run", *BASE, *scores, *media, "--gallery.name", f"../{ODD}")
    stderr = finish(follow(run.directory), 0)

    sent = OfflineRun(run.directory)
    assert sent.series("train/loss") == dict(enumerate(run.series("train/loss"), 1))
    assert list(sent.series(ODD).values()) == pytest.approx([1.5, math.nan, 3], nan_ok=True)
    assert len(sent.history()) == len(run.rows)
    assert sent.config.items() >= run.config.items()
    assert (sent.exit_code, sent.summary["dshost/status"]) == (0, "finished")
    assert sent.summary["dshost/weights_hash"] == run.weights_hash

    assert html.escape(text) in sent.media(sent.series(f"../{ODD}")[6]).read_text()
    assert sent.series(f"../{ODD}/scalar") == {6: 600, 12: 1200}
    assert sum(sent.series(f"../{ODD}/histogram")[6]["values"]) == 3
    for kind, suffix in ("image", "png"), ("audio", "wav"):
        (logged,) = run.directory.glob(f"media/*/step-00000006*.{suffix}")
        assert sent.media(sent.series(f"../{ODD}/{kind}")[6]).read_bytes() == logged.read_bytes()
    assert API_KEY not in stderr
    assert files_holding(API_KEY, tmp_path) == []

    before = sent.file.read_bytes()
    finish(follow(run.directory), 0)
    assert OfflineRun(run.directory).file.read_bytes() == before


def test_a_live_run_is_followed_through_a_kill_and_a_rewritten_history(tmp_path, follow):
    directory = tmp_path / "run"
    saving = [*BASE, "--plugin", "ckpt", "--ckpt.every", 4, "--plugin", "scripted"]
    follower = follow(directory, "--wait")
    fit(directory, *saving, "--scripted.kill-at", 11, status=1)
    wait_until(lambda: ledger_length(directory) > 12, 600)
    run = fit(directory, *saving, "--optim.lr", 0.1, "--allow-changes")
    finish(follower, 0)

    sent = OfflineRun(directory)
    assert sent.history() == run.history()
    assert (sent.exit_code, sent.config["optim.lr"]) == (0, 0.1)


def test_it_ends_with_a_run_that_is_stopped_under_it(tmp_path, follow):
    directory = tmp_path / "run"
    with launched("toy", "--max-epochs", 10**6, "--log-every", 20, "--run-dir", directory) as run:
        wait_until(lambda: (directory / "metrics.jsonl").exists(), 600)
        follower = follow(directory)
        wait_until(lambda: ledger_length(directory) > 0, 600)
        assert "another dshost-wandb" in finish(follow(directory), 2)
        send(run, run.pid, signal.SIGTERM)
        finish(follower, 0)
    sent = OfflineRun(directory)
    assert len(sent.rows) == len((directory / "metrics.jsonl").read_text().splitlines())
    assert (sent.exit_code, sent.summary["dshost/status"]) == (75, "stopped")


def test_the_trials_of_a_search_share_a_group(tmp_path, follow):
    folder = tmp_path / "search"
    trials = [fit(folder / "trials" / f"000{n}", *BASE, "--seed", n) for n in range(2)]
    (folder / "trials" / "0002").mkdir()
    (folder / "search.json").write_text('{"name": "abc"}')
    finish(follow(folder), 0)
    sent = [OfflineRun(trial.directory) for trial in trials]
    assert [each.history() for each in sent] == [trial.history() for trial in trials]
    assert [each.run.run_group for each in sent] == ["search-abc"] * 2
    assert [each.run.display_name for each in sent] == ["search-0000", "search-0001"]


def test_waiting_follows_a_stopped_search_until_it_has_finished(tmp_path, follow):
    directory = tmp_path / "s"
    gate = Gate(tmp_path, step=15)
    options, arguments = ("--trials", 2, "--pruner", "none", "--no-test"), (*TOY, *gate.arguments)
    gate.open(0)
    with searching(directory, RATES, options, arguments) as driver:
        driver.wait_until(lambda: gate.pid(1))
        driver.process.terminate()
        driver.wait_until(lambda: "stopping" in driver.log.read_text())
        gate.open()
        stopped = driver.finish(75)
    follower = follow(directory, "--wait")
    ledgers = stopped.run(1).directory / "wandb"
    wait_until(lambda: any("= " in each.read_text() for each in ledgers.glob("*.ledger")), 600)
    with pytest.raises(subprocess.TimeoutExpired):
        follower.wait(3)
    last = search(directory, RATES, options, arguments).run(1)
    finish(follower, 0)
    assert OfflineRun(last.directory).history() == last.history()


def test_what_is_no_run_is_refused(tmp_path, follow):
    (tmp_path / "file").touch()
    assert "holds no training run" in finish(follow(tmp_path / "file"), 2)
