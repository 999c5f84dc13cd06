"""The tune callback, with the test as its driver."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

from harness import Run, command, dshost, environment, fit, wait_until
from searches import TOY, Gate


class Trial:
    def __init__(self, process, line):
        self.process, self.line = process, line
        self.reader = line.makefile()

    def hear(self):
        return json.loads(self.reader.readline())

    def answer_all(self, stop_at=None):
        reports = []
        for text in self.reader:
            reports.append(report := json.loads(text))
            if report["checkpoint"]:
                assert (Path(report["checkpoint"]) / "manifest.json").exists()
            verdict = "stop" if report["step"] == stop_at else "continue"
            self.line.sendall(f"{verdict} {report['step']}\n".encode())
        return reports

    def hang_up(self):
        self.line.shutdown(socket.SHUT_RDWR)

    def finish(self, status):
        stderr = self.process.communicate(timeout=300)[1]
        assert self.process.returncode == status, stderr
        return stderr


@contextlib.contextmanager
def driven(directory, *arguments):
    ours, theirs = socket.socketpair()
    ours.settimeout(300)
    line = command(*TOY, "--run-dir", directory, "--threads", 1, "--plugin", "tune", *arguments)
    with theirs:
        process = subprocess.Popen(
            [*line, f"--tune.socket={theirs.fileno()}"],
            env=environment(),
            pass_fds=[theirs.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
    with ours, process:
        try:
            yield Trial(process, ours)
        finally:
            process.kill()


def test_each_validation_is_reported_and_again_with_its_checkpoint(tmp_path):
    with driven(tmp_path / "run") as trial:
        reports = trial.answer_all()
        trial.finish(0)
    run = Run(tmp_path / "run")
    fresh = [report for report in reports if not report["checkpoint"]]
    assert [(r["validation"], r["step"], r["last"]) for r in fresh] == [
        (1, 10, False),
        (2, 20, False),
        (3, 30, True),
    ]
    assert [report["metrics"]["val/loss"] for report in fresh] == run.series("val/loss")
    assert [report for report in reports if report["checkpoint"]] == [
        report | {"checkpoint": f"{run.directory}/checkpoints/step-{report['step']:08d}"}
        for report in fresh
    ]
    alone = fit(tmp_path / "alone", "--config", run.directory / "config.json", "--no-plugin=ckpt")
    assert alone.weights_hash == run.weights_hash
    assert alone.checkpoints == []


def test_stop_finishes_all_ranks_on_the_weights_that_were_scored(tmp_path):
    with driven(tmp_path, "--devices", 2, "--tune.save=false") as trial:
        reports = trial.answer_all(stop_at=20)
        trial.finish(0)
    assert [report["step"] for report in reports] == [10, 20]
    summary = Run(tmp_path).summary
    assert (summary["status"], summary["step"], summary["stopped_early"]) == ("finished", 20, True)


def test_a_validation_that_no_driver_judged_is_put_to_the_next(tmp_path):
    with driven(tmp_path, "--devices", 2) as trial:
        unjudged = trial.hear()
        trial.hang_up()
        trial.finish(75)
    assert Run(tmp_path).checkpoints == [10]
    with driven(tmp_path, "--devices", 2) as trial:
        assert trial.answer_all(stop_at=10)[0] == unjudged
        trial.finish(0)
    assert Run(tmp_path).summary["step"] == 10


def test_a_trial_saves_and_exits_between_validations_once_its_driver_is_gone(tmp_path):
    with driven(tmp_path, "--max-steps", 10**9, "--val-every", 10**9) as trial:
        wait_until((tmp_path / "metrics.jsonl").exists, 300)
        trial.hang_up()
        assert "search that started this trial is gone" in trial.finish(75)
    assert Run(tmp_path).checkpoints[-1] == Run(tmp_path).summary["step"]


def test_a_stuck_trial_is_killed_once_its_driver_is_gone(tmp_path):
    gate = Gate(tmp_path, step=1)
    with driven(tmp_path / "0000", *gate.arguments, "--tune.linger", 0) as trial:
        wait_until(lambda: gate.pid(0), 300)
        trial.hang_up()
        assert "SIGKILL" in trial.finish(1)


def test_a_signal_stops_a_trial_whose_driver_does_not_answer(tmp_path):
    with driven(tmp_path) as trial:
        trial.line.sendall(b"stop 7\n")  # about another step, so it is no answer
        trial.hear()
        trial.process.terminate()
        trial.finish(75)


def test_an_answer_outside_the_protocol_fails_the_run(tmp_path):
    with driven(tmp_path) as trial:
        trial.line.sendall(b"maybe 10\n")
        assert "'maybe 10', not 'continue STEP' or 'stop STEP'" in trial.finish(1)


def test_a_descriptor_that_is_no_socket_is_refused(tmp_path):
    arguments = ("--run-dir", tmp_path, "--plugin", "tune", "--tune.socket", 1)
    assert "run the search with dshost-tune" in dshost(*TOY, *arguments, status=2).stderr
