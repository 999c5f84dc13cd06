"""dshost-wandb through W&B's own client, offline or against a stand-in for its server."""

import gzip
import html
import json
import math
import re
import signal
import struct
import subprocess

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from harness import BUILD, Run, environment, fit, wait_until
from processes import finish, launched, send
from searches import RATES, TOY, Gate, search, searching
from services import HERMETIC, files_holding, mock_server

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


class Service:
    """As much of W&B's server as its client needs to write a history, and to find it again."""

    def __init__(self, status_for_deleted=410):
        self.rows, self.opened, self.refused = {}, [], []
        self._deleted, self._status = set(), status_for_deleted

    def delete(self, run_id):
        self._deleted.add(run_id)
        del self.rows[run_id]

    def steps(self, run_id):
        return [row["step"] for row in self.rows[run_id]]

    def __call__(self, request):
        is_packed = request.headers["Content-Encoding"] == "gzip"
        body = gzip.decompress(request.body) if is_packed else request.body
        if request.path == "/graphql":
            query = json.loads(body)
            return self._answer(re.search(r"(?:query|mutation) (\w+)", query["query"])[1], query)
        if found := re.fullmatch(r"/files/me/dshost/(.+)/file_stream", request.path):
            if found[1] not in self.rows:
                return 404, {}
            part = json.loads(body).get("files", {}).get("wandb-history.jsonl", {})
            if part:
                self.rows[found[1]][part["offset"] :] = map(json.loads, part["content"])
        return 200, {}

    def _answer(self, operation, query):
        name = (query.get("variables") or {}).get("name")
        data = {"viewer": {"id": "1", "entity": "me", "username": "me"}}
        if operation == "UpsertBucket" and name in self._deleted:
            self.refused.append(name)
            message = f"run {name} was previously created and deleted; try a new run id"
            return self._status, {"errors": [{"message": message}]}
        if operation == "UpsertBucket":
            self.rows.setdefault(name, [])
            project = {"name": "dshost", "entity": {"name": "me"}}
            data = {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        elif operation == "RunResumeStatus":
            self.opened.append(name)
            data = {"model": {"bucket": self._describe(name)}}
        elif operation == "Run":
            data = {"project": {"run": self._describe(name)}}
        elif operation == "CreateRunFiles":
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return 200, {"data": data}

    def _describe(self, name):
        if name not in self.rows:
            return None
        rows = self.rows[name]
        return {
            "id": name,
            "name": name,
            "state": "finished",
            "config": "{}",
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": json.dumps(rows[-1] if rows else {}),
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "eventsTail": "[]",
            "historyLineCount": len(rows),
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


@pytest.fixture
def follow(tmp_path):
    """Starts dshost-wandb, offline unless given a `url`, with none of the user's own settings."""
    env = {k: v for k, v in environment().items() if not k.startswith("WANDB_")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": API_KEY}
    env |= {f"WANDB_{part}_DIR": str(tmp_path / "home") for part in ("CONFIG", "CACHE", "DATA")}
    env |= {"WANDB_X_SERVICE_WAIT": "600", "WANDB_INIT_TIMEOUT": "600"}
    started = []

    def start(*arguments, url=None, **extra):
        if url is not None:
            extra |= {"WANDB_MODE": "online", "WANDB_BASE_URL": url, "HOME": str(tmp_path / "home")}
            extra |= {name: HERMETIC[name] for name in ("no_proxy", "NO_PROXY")}
        command = [BUILD / "bin" / "dshost-wandb", *arguments]
        started.append(
            subprocess.Popen(
                command, env=env | extra, cwd=tmp_path, stderr=subprocess.PIPE, text=True
            )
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


def test_a_run_that_was_deleted_is_sent_again_and_goes_on_under_its_new_id(tmp_path, follow):
    saving = [*BASE, "--plugin", "ckpt"]
    directory = fit(tmp_path / "run", *saving, "--stop-at-step", 6, status=75).directory
    first = (directory / ".run-id").read_text()
    service = Service()
    with mock_server(service) as url:
        finish(follow(directory, url=url), 0)
        assert service.opened == [first]
        steps = service.steps(first)

        service.delete(first)
        stderr = finish(follow(directory, url=url), 0)
        assert f"{first}-2" in stderr
        assert service.steps(f"{first}-2") == steps

        run = fit(directory, *saving)
        finish(follow(directory, url=url), 0)
    assert service.steps(f"{first}-2") == run.series("step")
    assert service.refused == [first]
    assert API_KEY not in stderr
    assert files_holding(API_KEY, tmp_path) == []


@pytest.mark.slow
def test_a_run_that_is_deleted_while_it_is_followed_arrives_in_the_end(tmp_path, follow):
    directory = tmp_path / "run"
    service = Service(status_for_deleted=409)  # which the client tries again, here only once
    endless = ["toy", "--max-epochs", 10**6, "--log-every", 500, "--run-dir", directory]
    with mock_server(service) as url, launched(*endless) as run:
        wait_until(lambda: (directory / "metrics.jsonl").exists(), 600)
        follower = follow(directory, url=url, WANDB_X_GRAPHQL_RETRY_MAX="1")
        wait_until(lambda: ledger_length(directory) > 0, 600)
        (first,) = service.rows
        service.delete(first)
        send(run, run.pid, signal.SIGTERM)
        finish(follower, 0)
    assert service.steps(f"{first}-2") == Run(directory).series("step")


def test_what_is_no_run_is_refused(tmp_path, follow):
    (tmp_path / "file").touch()
    assert "holds no training run" in finish(follow(tmp_path / "file"), 2)
