"""Keeps one run in W&B up to date with one run directory."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import wandb

from dshost.wandb.ledger import UNKNOWN, Ledger
from dshost.wandb.records import Entries, Entry, digest_of, key_for
from dshost.wandb.source import Record, RunFiles

EXIT_CODES = {"finished": 0, "stopped": 75, "failed": 1, "killed": 137}
INTERRUPTED = 255  # W&B shows it as killed
RESULTS = ("status", "samples", "samples_per_second", "stopped_early", "weights_hash", "error")
# W&B's status for it is also that of a passing conflict, so only the words tell.
DELETED = "previously created and deleted"


@dataclass(frozen=True)
class Target:
    offline: bool
    project: str | None
    entity: str | None
    group: str | None
    name: str | None
    folder: Path | None  # for W&B's own files, in place of each run's directory


def say(text: str) -> None:
    print(f"dshost-wandb: {text}", file=sys.stderr)


def open_run(directory: Path, target: Target, ledger: Ledger) -> wandb.Run:
    while True:
        try:
            return wandb.init(
                id=ledger.wandb_id,
                name=target.name or directory.name,
                project=target.project,
                entity=target.entity,
                group=target.group,
                dir=target.folder or directory,
                mode="offline" if target.offline else "online",
                resume=None if target.offline else "allow",
                reinit="create_new",
                # They would describe this process, and not the run.
                settings=wandb.Settings(
                    console="off",
                    disable_git=True,
                    save_code=False,
                    x_disable_meta=True,
                    x_disable_stats=True,
                    x_save_requirements=False,
                ),
            )
        except wandb.Error as error:
            if DELETED not in str(error):
                raise
        ledger.note_deletion()
        say(f"this run was deleted in W&B, so it is sent again with the id {ledger.wandb_id}")


def is_on_server(target: Target, wandb_id: str) -> bool:
    """False too if W&B cannot say: opening the run then reports the cause."""
    try:
        wandb.Api().run("/".join(filter(None, [target.entity, target.project, wandb_id])))
    except (wandb.Error, ValueError):
        return False
    return True


class Session:
    """One W&B run, from init to finish.

    Online, it goes on where the last session ended. An offline run cannot be opened again, so each
    session writes the whole history, and then takes the place of those before it.
    """

    def __init__(self, files: RunFiles, target: Target, run_id: str, ledger: Ledger) -> None:
        self.run_id = run_id
        self._files, self._ledger, self._offline = files, ledger, target.offline
        self._entries = Entries(files)
        self._config = files.config()
        self._run = open_run(files.directory, target, ledger)
        self._run.config.update(self._config, allow_val_change=True)  # type: ignore[no-untyped-call]
        # W&B's own step can only grow, and a validation shares its step with a training row.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        held = 0 if target.offline else self._run.step
        # A run restored from a mirror has lost its ledger.
        self._held_through = -1
        if held > len(ledger):
            self._held_through = self._run.summary.get("step", -1)  # type: ignore[no-untyped-call]
        ledger.reopen(held)

    def send_news(self) -> None:
        config = self._files.config()
        if config and config != self._config and self._files.run_id() == self.run_id:
            self._config = config
            self._run.config.update(config, allow_val_change=True)  # type: ignore[no-untyped-call]
        for number, entry in enumerate(self._entries.read()):
            # The files are open by now, so they stay this run's.
            if number == 0 and self._files.run_id() != self.run_id:
                return
            if entry.digest not in self._ledger.digests and entry.step > self._held_through:
                self._send(entry)

    def _send(self, entry: Entry) -> None:
        try:
            values = entry.values(self._files.media_index.parent)
        except (OSError, ValueError, KeyError, TypeError) as error:
            say(f"warning: skipping {entry.media_key!r} at step {entry.step}: {error}")
            values = {"step": entry.step}
        self._ledger.add(entry.digest)
        self._run.log(values, step=len(self._ledger) - 1, commit=True)

    def finish(self, ending: Record | None, mark: str | None) -> None:
        """Without an ending, the run goes on and only the following has ended."""
        code = INTERRUPTED
        if ending is not None:
            code = EXIT_CODES.get(str(ending.get("status")), 1)
            last = ending.get("metrics", {})
            self._run.summary.update(
                {key_for(name): value for name, value in last.items() if value is not None}
                | {f"dshost/{name}": ending[name] for name in RESULTS if name in ending}
            )
        if code == EXIT_CODES["stopped"]:
            self._run.mark_preempting()
        own = Path(self._run.dir).parent
        self._run.finish(exit_code=code)
        if self._offline:
            for earlier in own.parent.glob(f"offline-run-*-{self.run_id}*"):
                if earlier != own:
                    shutil.rmtree(earlier)
        self._ledger.close(mark)


class Follower:
    def __init__(self, directory: Path, target: Target) -> None:
        self.files = RunFiles(directory)
        self._target = target
        self._session: Session | None = None
        self._settled: list[tuple[int, int]] | None = None  # the files as W&B has them
        self._sought_at: str | None = None  # the mark at which W&B was last asked for the run
        self.ending: Record | None = None  # once W&B has it

    def poll(self) -> None:
        stamp = self.files.stamp()
        run_id, ending = self.files.run_id(), self.files.ending()
        if stamp == self._settled and ending is not None:
            return
        self.ending = None
        if self._session is not None and self._session.run_id != run_id:
            self.close({"status": "killed"})
        if not run_id:
            return
        mark = None if ending is None else digest_of([ending, self.files.config()])
        if self._session is None:
            ledger = self._open_ledger(run_id)
            is_closed = mark is not None and ledger.mark == mark
            if is_closed and self._is_whole(ledger, run_id) and not self._has_gone(ledger):
                ledger.close()
                self._settled, self.ending = stamp, ending
                return
            self._session = Session(self.files, self._target, run_id, ledger)
        self._session.send_news()
        # The next poll checks it: an offline run that holds rows which were undone is written anew.
        if ending is not None:
            self.close(ending, mark)

    def close(self, ending: Record | None = None, mark: str | None = None) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.finish(ending, mark)

    def _folder(self) -> Path:
        return (self._target.folder or self.files.directory) / "wandb"

    def _open_ledger(self, run_id: str) -> Ledger:
        target = self._target
        where = "offline" if target.offline else digest_of([target.entity, target.project])
        return Ledger(self._folder() / f"dshost-{run_id}-{where}.ledger", run_id)

    def _is_whole(self, ledger: Ledger, run_id: str) -> bool:
        due = {entry.digest for entry in Entries(self.files).read()}
        if self._target.offline:
            return due == ledger.digests and any(self._folder().glob(f"offline-run-*-{run_id}*"))
        return due <= ledger.digests or UNKNOWN in ledger.digests

    def _has_gone(self, ledger: Ledger) -> bool:
        """It asks once for each ending, lest a run that cannot be read be sent for ever."""
        if self._target.offline or self._sought_at == ledger.mark:
            return False
        self._sought_at = ledger.mark
        return not is_on_server(self._target, ledger.wandb_id)
