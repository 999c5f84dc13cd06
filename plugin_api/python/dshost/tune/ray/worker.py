"""One attempt at a trial of `dshost-tune --backend ray`, in a Ray worker."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ray import tune

from dshost.tune.command import Command
from dshost.tune.directory import TRIAL_FILE
from dshost.tune.errors import STOPPED
from dshost.tune.gpus import visible_gpus, with_free_memory
from dshost.tune.process import Ending, Report, TrialProcess, lock_trial
from dshost.tune.slots import Needs, Slot
from dshost.tune.trial import ENDED

HEARTBEAT = 1.0


class Worker(tune.Trainable):  # type: ignore[misc]
    """Tune can only tell a worker to end, so verdicts come through the trial's file."""

    command: Command
    needs: Needs
    cpus: int
    runs: Path

    def setup(self, config: dict[str, Any]) -> None:
        self._params = json.loads(config["params"])
        self._run_dir = self.runs / f"{config['number']:04d}"
        self._process: TrialProcess | None = None
        self._unanswered: Report | None = None

    def step(self) -> dict[str, Any]:
        state = json.loads((self._run_dir / TRIAL_FILE).read_bytes())["state"]
        return self._attend(self._process, state) if self._process else self._launch(state)

    def cleanup(self) -> None:
        if self._process is not None:
            self._process.stop()
            self._process.wait()

    def _launch(self, state: str) -> dict[str, Any]:
        if state == "stopped":
            return ended(Ending(STOPPED))
        gpus = visible_gpus() if self.needs.gpus else []
        if with_free_memory(gpus, self.needs.gpu_free) != gpus:
            return waiting("waiting for a GPU's memory to be free")
        if (lock := lock_trial(self._run_dir)) is None:
            return waiting("waiting for a lost worker's trial to save and exit")
        slot = Slot(threads=self.needs.threads_on(self.cpus))
        self._process = TrialProcess(self.command, self._params, self._run_dir, lock, slot)
        return {"alive": True}

    def _attend(self, process: TrialProcess, state: str) -> dict[str, Any]:
        if self._unanswered:
            process.answer(self._unanswered, go_on=state not in ENDED)
            self._unanswered = None
        if state == "stopped":
            process.stop()
        while isinstance(message := process.receive(HEARTBEAT), Report) and message.checkpoint:
            process.answer(message)
        if isinstance(message, Ending):
            self._process = None
            return ended(message)
        self._unanswered = message
        return {"report": json.dumps(asdict(message))} if message else {"alive": True}


def waiting(reason: str) -> dict[str, Any]:
    time.sleep(HEARTBEAT)
    return {"waits": reason}


def ended(ending: Ending) -> dict[str, Any]:
    return {"ending": json.dumps(asdict(ending)), "done": True}
