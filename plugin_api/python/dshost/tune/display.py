"""Shows a search on stderr: as a live table on a terminal, and as timestamped lines in a log."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Sequence

from dshost.tune.table import clip, compact, printable, table, tally, width_of
from dshost.tune.trial import Goal, Trial

SECONDS_BETWEEN_REDRAWS = 0.2


class Display:
    def __init__(self, goal: Goal, planned: int) -> None:
        self._goal, self._planned = goal, planned
        self._is_live = sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb"
        self._drawn: list[str] = []
        self._drawn_at = -math.inf
        self._status = ""

    def say(self, text: str) -> None:
        lines = "\n".join(map(printable, text.splitlines())) + "\n"
        if self._is_live:
            self._write(self._erase() + lines)
        else:
            self._write(time.strftime("%Y-%m-%d %H:%M:%S ") + lines)

    def status(self, text: str) -> None:
        """What the search as a whole is waiting for, if anything."""
        if text and text != self._status and not self._is_live:
            self.say(text)
        self._status = text

    def changed(self, trial: Trial) -> None:
        if trial.error:
            self.say(f"trial {trial.number} {trial.state}: {trial.error}")
        elif self._is_live or trial.state == "waiting":
            return
        elif trial.state == "running":
            self.say(f"trial {trial.number} running  {self.params_of(trial)}")
        else:
            self.say(f"trial {trial.number} {trial.state}{self._progress_of(trial)}")

    def reported(self, trial: Trial) -> None:
        if not self._is_live:
            self.say(f"trial {trial.number}{self._progress_of(trial)}")

    def refresh(self, trials: Sequence[Trial]) -> None:
        if not self._is_live or time.monotonic() - self._drawn_at < SECONDS_BETWEEN_REDRAWS:
            return
        self._drawn_at = time.monotonic()
        width, height = self._size()
        footer = [
            clip(line, width) for line in (tally(trials, self._planned), self._status) if line
        ]
        lines = table(trials, self._goal, width, height - len(footer) - 1) + footer
        if lines != self._drawn:
            self._write(self._erase() + "".join(f"{line}\n" for line in lines))
            self._drawn = lines

    def close(self, trials: Sequence[Trial]) -> None:
        """Leaves the whole table standing."""
        width = self._size()[0] if self._is_live else sys.maxsize
        lines = table(trials, self._goal, width, sys.maxsize)
        self._write(self._erase() + "".join(f"{line}\n" for line in lines))
        self.say(tally(trials, self._planned))

    @staticmethod
    def params_of(trial: Trial) -> str:
        return "  ".join(f"{key} {compact(value)}" for key, value in sorted(trial.params.items()))

    def _progress_of(self, trial: Trial) -> str:
        if not trial.values:
            return ""
        latest = compact(trial.values[max(trial.values)])
        return f" at step {trial.step}  {self._goal.metric} {latest}"

    def _erase(self) -> str:
        # A terminal that was narrowed meanwhile has wrapped the lines.
        rows = sum(max(1, math.ceil(width_of(line) / self._size()[0])) for line in self._drawn)
        self._drawn = []
        # The first row goes by itself: tmux copies a screen cleared from its top to the scrollback.
        return f"\r\x1b[{rows}A\x1b[K\x1b[B\x1b[J\x1b[A" if rows else ""

    @staticmethod
    def _size() -> tuple[int, int]:
        with contextlib.suppress(OSError):
            width, height = os.get_terminal_size(sys.stderr.fileno())
            if width > 0 and height > 0:
                return width, height
        return 80, 24

    @staticmethod
    def _write(text: str) -> None:
        # A closed terminal or pipe must not end the search in the middle of a trial's save.
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()
