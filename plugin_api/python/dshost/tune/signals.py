"""Signals only leave a note, which the search reads between two of its steps."""

import signal
import time
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Wrappers such as timeout(1) pass one interrupt on twice, faster than anyone presses a key.
ECHO_SECONDS = 0.05


class StopSignals:
    def __init__(self) -> None:
        self.stop = False  # let the trials save
        self.quit = False  # a second Ctrl-C: do not wait for that
        self._interrupted_at: float | None = None

    def install(self) -> None:
        for number in STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.stop = True
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
        elif time.monotonic() - self._interrupted_at > ECHO_SECONDS:
            self.quit = True
