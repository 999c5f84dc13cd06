"""The search's directory: what defines the search, and a run directory for each trial."""

import itertools
import json
import os
import shutil
import socket
import uuid
from pathlib import Path
from typing import Any

from dshost.tune.errors import UsageError
from dshost.tune.process import try_lock

FORMAT = 1
TRIAL_FILE = "trial.json"
# They follow the machine that a search is resumed on.
MACHINE_SETTINGS = ("threads", "timeout", "run-dir")


def write_json(path: Path, content: Any) -> None:
    """A kill or a power cut leaves the old file or the new."""
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    data = text.encode(errors="backslashreplace")
    if path.exists() and path.read_bytes() == data:
        return
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def differences(owner: str, old: dict[str, Any], new: dict[str, Any], keys: set[str]) -> list[str]:
    def show(side: dict[str, Any], key: str) -> str:
        return json.dumps(side[key], ensure_ascii=False) if key in side else "absent"

    changed = [key for key in sorted(keys) if old.get(key) != new.get(key)]
    return [f"{owner}{key} was {show(old, key)}, is {show(new, key)}" for key in changed]


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    # A setting on one side alone came with another plugin, or with a newer dshost.
    shared = before.keys() & now.keys()
    return differences("dshost's ", before, now, shared - {*MACHINE_SETTINGS})


def list_changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    searched = {*before["space"], *now["space"]}
    return [
        *differences("--", before, now, now.keys() - {"space", "settings"}),
        *differences("the space's ", before["space"], now["space"], searched),
        *changed_settings(before["settings"], now["settings"]),
    ]


class SearchDirectory:
    """It is locked until this process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.definition = self.path / "search.json"
        self.database = self.path / "optuna.db"
        self.best = self.path / "best.json"
        self.summary = self.path / "summary.json"
        self.trials = self.path / "trials"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("a+b", buffering=0)
        except OSError as error:
            raise UsageError(f"cannot use {path} as --dir: {error.strerror}") from None
        if not try_lock(self._lock):
            self._lock.seek(0)
            holder = self._lock.read().decode(errors="replace").strip() or "another process"
            raise UsageError(f"{path} is in use by {holder}; wait for it, or choose another --dir")
        self._lock.truncate(0)
        self._lock.write(f"pid {os.getpid()} on {socket.gethostname()}\n".encode())

    def name_for(self, definition: dict[str, Any]) -> str:
        """The name of this very search if it was begun here before, or else a new one."""
        if not self.definition.exists():
            for taken in (self.trials, self.best, self.summary, self.path / "config.json"):
                if taken.exists():
                    raise UsageError(f"{taken} is not part of a search; choose another --dir")
            return f"search-{uuid.uuid4().hex[:12]}"
        try:
            before = json.loads(self.definition.read_bytes())
            if before["format"] != FORMAT:
                raise UsageError(
                    f"{self.definition} was written by another release of dshost-tune; use that one"
                )
            changes, name = list_changes(before, definition), str(before["name"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(f"{self.definition} is damaged; choose another --dir") from None
        if changes:
            raise UsageError(
                "\n  ".join([f"{self.path} holds a different search:", *changes])
                + "\nUndo the changes to resume it, or choose another --dir"
            )
        return name

    def begin(self, name: str, definition: dict[str, Any]) -> None:
        if not self.definition.exists():
            write_json(self.definition, {"format": FORMAT, "name": name, **definition})
        self.trials.mkdir(exist_ok=True)
        self.summary.unlink(missing_ok=True)

    def end(self, status: str) -> None:
        """As in a run's directory, the summary is absent after a kill."""
        write_json(self.summary, {"status": status})

    def trial(self, number: int) -> Path:
        return self.trials / f"{number:04d}"

    def drop_checkpoints(self, number: int) -> None:
        run = self.trial(number)
        # Renamed first, so that a kill leaves no half of a checkpoint in its place.
        trash = run / ".trash-checkpoints"
        if (run / "checkpoints").exists():
            (run / "checkpoints").rename(trash)
        shutil.rmtree(trash, ignore_errors=True)
        (run / "model.safetensors").unlink(missing_ok=True)

    def set_aside(self) -> Path:
        """Frees the directory for another search, and keeps this one's logs."""
        names = (self.path / "set-aside" / f"search-{number}" for number in itertools.count(1))
        target = next(name for name in names if not name.exists())
        target.mkdir(parents=True)
        for part in (self.trials, self.definition):
            part.rename(target / part.name)
        return target
