"""What a search looks for, and what it knows of each trial."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from dshost.tune.space import Point

State = Literal["waiting", "running", "stopped", "finished", "pruned", "diverged", "failed"]
ENDED: tuple[State, ...] = ("finished", "pruned", "diverged", "failed")


@dataclass
class Trial:
    number: int
    params: Point
    state: State = "waiting"
    step: int = 0
    values: dict[int, float] = field(default_factory=dict)  # by validation, from 1
    error: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED


@dataclass(frozen=True)
class Goal:
    metric: str
    mode: Literal["min", "max"]
    score: Literal["last", "best"]

    def score_of(self, trial: Trial) -> float | None:
        if not trial.values:
            return None
        last = trial.values[max(trial.values)]
        if self.score == "last" or not math.isfinite(last):
            return last
        return (min if self.mode == "min" else max)(trial.values.values())

    def ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        """The best first. One that ran to its end beats any other; of equals the earlier wins."""

        def place(trial: Trial) -> tuple[int, float, int]:
            score = self.score_of(trial)
            if score is None or trial.state in ("diverged", "failed"):
                return 2, 0, trial.number
            cost = score if self.mode == "min" else -score
            return int(trial.state != "finished"), cost, trial.number

        return sorted(trials, key=place)

    def best_of(self, trials: Iterable[Trial]) -> Trial | None:
        sound = self.ranked(trial for trial in trials if trial.state in ("finished", "pruned"))
        return sound[0] if sound else None
