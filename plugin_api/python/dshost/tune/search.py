"""The rules of a search, whichever back end runs its processes."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from dshost.tune.directory import TRIAL_FILE, SearchDirectory, write_json
from dshost.tune.display import Display
from dshost.tune.errors import FINISHED, USAGE, SearchError, UsageError
from dshost.tune.process import Ending, Report
from dshost.tune.signals import StopSignals
from dshost.tune.space import Choice, Space
from dshost.tune.study import Study
from dshost.tune.trial import Goal, State, Trial

# A trial that is killed this often in a row, without a validation between, has failed.
MOST_INTERRUPTIONS = 3
LEAST_FAILURES = 3


@dataclass(frozen=True)
class Plan:
    space: Space
    goal: Goal
    trials: int
    keep: int | None
    list_changes: Callable[[], list[str]]  # to dshost's settings, since the search was checked


class Search:
    """Whatever a trial is told is stored first, so that a kill at any moment loses nothing."""

    def __init__(
        self,
        plan: Plan,
        study: Study,
        directory: SearchDirectory,
        display: Display,
        signals: StopSignals,
    ) -> None:
        self.plan, self.directory, self.display, self.signals = plan, directory, display, signals
        self._study = study
        self.trials = study.load()
        if directory.trial(len(self.trials)).exists():
            raise UsageError(
                f"the storage lacks trials that {directory.trials} holds; bring back "
                f"{directory.database.name} or the database, or choose another --dir"
            )
        self.hopeless: SearchError | None = None  # what any trial would end with
        self.changes: list[str] = []  # why no further trial would be one of this search
        self._queue = deque(trial for trial in self.trials if not trial.has_ended)
        self._alive: set[int] = set()
        self._interruptions: Counter[int] = Counter()

    @property
    def is_stopping(self) -> bool:
        return self.signals.stop or self.hopeless is not None or bool(self.changes)

    @property
    def has_next(self) -> bool:
        return not self.is_stopping and (bool(self._queue) or len(self.trials) < self.plan.trials)

    @property
    def is_complete(self) -> bool:
        return len(self.trials) >= self.plan.trials and all(t.has_ended for t in self.trials)

    def next_trial(self) -> Trial:
        if not self._queue:
            self.trials.append(self._study.ask())
            self._queue.append(self.trials[-1])
        trial = self._queue.popleft()
        self._alive.add(trial.number)
        self.change(trial, "waiting")
        return trial

    def put_back(self, trial: Trial) -> None:
        self._alive.discard(trial.number)
        self._queue.append(trial)
        self.change(trial, "stopped" if self.is_stopping else "waiting")

    def on_report(self, trial: Trial, report: Report) -> bool:
        """Returns whether the trial is to go on."""
        if report.checkpoint is not None:
            return True
        if not trial.has_ended:
            self._interruptions.pop(trial.number, None)
            self._judge(trial, report)
        return not trial.has_ended

    def on_ending(self, trial: Trial, ending: Ending) -> None:
        self._alive.discard(trial.number)
        if not trial.has_ended:
            self._settle(trial, ending)
        self.drop_checkpoints()
        if not self.is_stopping:
            changes = self.plan.list_changes()
            # A signal for the search may have ended the check too.
            self.changes = [] if self.signals.stop else changes

    def change(self, trial: Trial, state: State) -> None:
        trial.state = state
        if trial.has_ended:
            self._study.tell(trial)
        self.publish(trial)
        self.display.changed(trial)

    def publish(self, trial: Trial) -> None:
        score = self.plan.goal.score_of(trial)
        run_dir = self.directory.trial(trial.number)
        run_dir.mkdir(exist_ok=True)
        record = {
            "number": trial.number,
            "state": trial.state,
            "params": dict(sorted(trial.params.items())),
            "step": trial.step,
            "score": score if score is not None and math.isfinite(score) else None,
            "error": trial.error or None,
        }
        write_json(run_dir / TRIAL_FILE, record)

    def drop_checkpoints(self) -> None:
        """An ended trial only ever falls in the ranking, so the best is never among these."""
        if self.plan.keep is None:
            return
        ended = self.plan.goal.ranked(trial for trial in self.trials if trial.has_ended)
        for trial in ended[self.plan.keep :]:
            if trial.number not in self._alive:
                self.directory.drop_checkpoints(trial.number)

    def _judge(self, trial: Trial, report: Report) -> None:
        metric = self.plan.goal.metric
        if metric not in report.metrics:
            names = ", ".join(report.metrics)
            return self._lacks_score(trial, f"validation has no metric {metric!r}; it has {names}")
        value = report.metrics[metric]
        self._study.record(trial, report.validation, report.step, value)
        # Optuna judges the latest validation, which a resumed trial may not have reached again.
        may_prune = not report.last and report.validation == max(trial.values)
        if not math.isfinite(value):
            self._fail(trial, f"{metric} is not finite at step {report.step}", "diverged")
        elif may_prune and self._study.should_prune(trial):
            self.change(trial, "pruned")
        else:
            self.display.reported(trial)
        return None

    def _settle(self, trial: Trial, ending: Ending) -> None:
        if ending.status == FINISHED:
            self._finish(trial, ending)
        elif self.is_stopping:
            self.change(trial, "stopped")
        elif ending.was_interrupted:
            self._interruptions[trial.number] += 1
            if self._interruptions[trial.number] >= MOST_INTERRUPTIONS:
                self._fail(trial, ending.error)
            else:
                self.display.say(f"trial {trial.number} will resume: {ending.error}")
                self.put_back(trial)
        elif ending.diverged:
            self._fail(trial, ending.error, "diverged")
        else:
            self._fail(trial, ending.error)
            self._note_failure(trial, UsageError if ending.status == USAGE else SearchError)

    def _finish(self, trial: Trial, ending: Ending) -> None:
        metric = self.plan.goal.metric
        if not trial.values and metric not in ending.metrics:
            return self._lacks_score(trial, f"the run finished without a validation of {metric!r}")
        # Its last validation came while no driver listened.
        if not trial.values or ending.step > trial.step:
            last = Report(max(trial.values, default=0) + 1, ending.step, True, ending.metrics)
            self._judge(trial, last)
        if not trial.has_ended:
            self.change(trial, "finished")
        return None

    def _fail(self, trial: Trial, error: str, state: State = "failed") -> None:
        trial.error = error
        self.change(trial, state)

    def _lacks_score(self, trial: Trial, problem: str) -> None:
        self._fail(trial, problem)
        if not any(each.values for each in self.trials):
            self.hopeless = UsageError(f"--metric: {problem}")

    def _note_failure(self, trial: Trial, kind: type[SearchError]) -> None:
        """The search is hopeless if its first trials failed alike, whatever their values."""

        def error_of(each: Trial) -> str:
            return each.error.replace(str(self.directory.trial(each.number)), "RUN_DIR")

        error = error_of(trial)
        alike = [each.params for each in takewhile(lambda t: error_of(t) == error, self.trials)]
        tried_every_choice = all(
            {params[key] for params in alike} == set(dimension.values)
            for key, dimension in self.plan.space.items()
            if isinstance(dimension, Choice)
        )
        is_enough = len(alike) >= LEAST_FAILURES and tried_every_choice
        if (is_enough or len(alike) >= self.plan.trials) and not any(t.values for t in self.trials):
            self.hopeless = kind(f"every trial fails in the same way: {error}")
