"""Runs a search's trials on this machine."""

import select
import time
from dataclasses import dataclass

from dshost.tune.command import Command
from dshost.tune.process import Ending, TrialProcess, lock_trial
from dshost.tune.search import Search
from dshost.tune.slots import Needs, Slot, Slots
from dshost.tune.trial import Trial

TICK = 0.1


@dataclass(frozen=True)
class Running:
    trial: Trial
    process: TrialProcess
    slot: Slot


class LocalRunner:
    def __init__(self, search: Search, command: Command, needs: Needs) -> None:
        self._search, self._command = search, command
        self._slots = Slots(needs)
        self._running: list[Running] = []

    def run(self) -> None:
        search = self._search
        try:
            while self._running or search.has_next:
                self._start_trials()
                select.select([each.process for each in self._running], [], [], TICK)
                for each in list(self._running):
                    self._attend(each)
                search.display.refresh(search.trials)
        finally:
            for each in self._running:
                each.process.stop()
            for each in self._running:
                each.process.wait()

    def _start_trials(self) -> None:
        search = self._search
        while search.has_next and self._slots.has_room:
            slot = self._slots.take()
            search.display.status("" if slot else "waiting for a GPU's memory to be free")
            if slot is None:
                return
            trial = search.next_trial()
            run_dir = search.directory.trial(trial.number)
            # The ranks of a killed launcher follow it within moments.
            while (lock := lock_trial(run_dir)) is None and not search.is_stopping:
                time.sleep(TICK)
            if lock is None:
                return
            process = TrialProcess(self._command, trial.params, run_dir, lock, slot)
            self._running.append(Running(trial, process, slot))
            search.change(trial, "running")

    def _attend(self, running: Running) -> None:
        search, process = self._search, running.process
        if search.signals.quit:
            process.kill()
        elif search.is_stopping:
            search.display.status("stopping; a second Ctrl-C quits without saving")
            process.stop()
        while (message := process.receive()) is not None:
            if isinstance(message, Ending):
                self._running.remove(running)
                self._slots.give_back(running.slot)
                search.on_ending(running.trial, message)
                return
            process.answer(message, go_on=search.on_report(running.trial, message))
