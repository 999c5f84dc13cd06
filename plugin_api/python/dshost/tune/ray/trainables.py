"""A dshost run as a Ray Tune trainable."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ray import tune

from dshost.tune.command import RESERVED, Command
from dshost.tune.errors import FINISHED, SearchError, UsageError
from dshost.tune.process import Ending, Report, TrialProcess, wait_for_lock
from dshost.tune.slots import Slot
from dshost.tune.space import Point, canonical

Restore = Literal["everything", "weights"]
AUTHOR_FILE = "ray-trial-id"


def trainable(
    arguments: Sequence[str],
    *,
    restore: Restore = "everything",
    directory: str | Path | None = None,
) -> type:
    """A trainable that runs `dshost ARGUMENTS`, with each key of its config as an option.

    An iteration is a validation, and comes with its checkpoint. From another trial's checkpoint a
    trial takes "everything", under its new config, or only the "weights"; from its own it goes on.
    Its run directory is DIRECTORY/TRIAL_ID, by default inside Ray's temporary folder. Give it
    processors and GPUs with `tune.with_resources`, and ranks with `--devices`.
    """
    if isinstance(arguments, str):
        raise UsageError('give the arguments as a list, as in ["--max-steps", "100", "gpt"]')
    if restore not in ("everything", "weights"):
        raise UsageError(f'restore is {restore!r}, but must be "everything" or "weights"')
    members = {
        "command": Command.parse([str(word) for word in arguments]),
        "restores": restore,
        "runs": Path(directory).absolute() if directory else None,
    }
    return type("dshost", (Training,), members)


def as_point(config: Mapping[str, Any], prefix: str = "") -> Point:
    point: Point = {}
    for name, value in config.items():
        key = prefix + canonical(name)
        if isinstance(value, Mapping):
            point |= as_point(value, f"{key}.")
        elif key in RESERVED:
            raise UsageError(f"leave {key!r} out of the config: {RESERVED[key]}")
        elif isinstance(value, Path):
            point[key] = str(value)
        else:
            point[key] = value.item() if hasattr(value, "item") else value  # NumPy's scalars
    return point


class Training(tune.Trainable):  # type: ignore[misc]
    """A class, since Tune waits for its `cleanup`, and not for the end of a function."""

    command: Command
    restores: Restore
    runs: Path | None

    def setup(self, config: dict[str, Any]) -> None:
        self._params = as_point(config)
        self._run_dir = self.runs / self.trial_id if self.runs else Path(self.logdir) / "run"
        self._start: Point = {"resume": "never"}  # only Tune knows how far the trial had come
        self._checkpoint: Path | None = None
        self._process: TrialProcess | None = None
        self._unanswered: Report | None = None

    def step(self) -> dict[str, Any]:
        process = self._process = self._process or self._launch()
        if self._unanswered:
            process.answer(self._unanswered)
        result: dict[str, Any] = {}
        while not isinstance(message := process.receive(1), Ending):
            if message and message.checkpoint:
                self._checkpoint = Path(message.checkpoint)
                result = {**message.metrics, "step": message.step, "should_checkpoint": True}
                if not message.last:
                    # The trial waits, so that its checkpoint stays until Tune has a copy.
                    self._unanswered = message
                    return result
            if message:
                process.answer(message)
        self._process = self._unanswered = None
        if message.status != FINISHED:
            raise SearchError(message.error)
        return {**message.metrics, "step": message.step, **result, "done": True}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        if self._checkpoint is None:
            return
        # One that was only restored brings its author's name along.
        Path(checkpoint_dir, AUTHOR_FILE).write_text(self.trial_id)
        shutil.copytree(self._checkpoint, checkpoint_dir, dirs_exist_ok=True)

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self.cleanup()
        if not any(Path(checkpoint_dir).iterdir()):
            return  # Tune saved the trial before its first validation.
        # Tune may delete its own copy as soon as this returns.
        self._checkpoint = self._run_dir / "restored"
        with wait_for_lock(self._run_dir):
            # Tune has those that it wants, and dshost would set the rest aside at each restore.
            for outdated in (self._checkpoint, self._run_dir / "checkpoints"):
                shutil.rmtree(outdated, ignore_errors=True)
            shutil.copytree(checkpoint_dir, self._checkpoint)
        author = self._checkpoint / AUTHOR_FILE
        is_own = author.exists() and author.read_text() == self.trial_id
        if self.restores == "weights" and not is_own:
            self._start = {"resume": "never", "init-from": str(self._checkpoint)}
        else:
            self._start = {"resume": str(self._checkpoint), "allow-changes": True}

    def cleanup(self) -> None:
        if self._process is not None:
            self._process.stop()
            self._process.wait()
        self._process = self._unanswered = None

    def _launch(self) -> TrialProcess:
        settings = self.command.resolve_own(self._params)
        cpus = self.trial_resources.required_resources.get("CPU", 1) if self.trial_resources else 0
        slot = Slot(threads=max(1, int(cpus) // settings["devices"]) if cpus else 0)
        values = self._params | self._start | {"tune.save": True}
        command = self.command.for_trials(settings)
        return TrialProcess(command, values, self._run_dir, wait_for_lock(self._run_dir), slot)
