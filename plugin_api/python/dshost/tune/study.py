"""The search's memory and its decisions, which are Optuna's on either back end."""

import math
import random
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from dshost.tune.errors import UsageError
from dshost.tune.space import Choice, Integers, Point, Range, Space
from dshost.tune.storage import StorageUrl
from dshost.tune.trial import Goal, Trial

LARGEST_GRID = 1_000_000


@dataclass(frozen=True)
class Method:
    sampler: str
    seed: int
    pruner: str
    grace: int
    reduction: int


def grid_size(space: Space) -> int:
    size = 1
    for key, dimension in space.items():
        if isinstance(dimension, Range):
            raise UsageError(f'a grid cannot cover the range of {key!r}; use "choice" or "int"')
        size *= len(dimension.values)
    if size > LARGEST_GRID:
        raise UsageError(f"a grid has at most {LARGEST_GRID:,} points; use --sampler random or tpe")
    return size


class GridPoint(RandomSampler):
    """Optuna's GridSampler raises at its last trial unless `Study.optimize` drives it."""

    def __init__(self, space: Space, index: int) -> None:
        super().__init__()
        self._point: Point = {}
        for key, dimension in space.items():
            assert not isinstance(dimension, Range)
            index, place = divmod(index, len(dimension.values))
            self._point[key] = dimension.values[place]

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return self._point[param_name]


def open_storage(url: StorageUrl | None, file: Path) -> optuna.storages.BaseStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # A path in a URL would end at its first ? or #.
    options = {"pool_pre_ping": True} if url else {"creator": lambda: sqlite3.connect(file, 60)}
    try:
        return optuna.storages.RDBStorage(url.text if url else "sqlite://", options)
    except Exception as error:  # each database's driver has exceptions of its own
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UsageError(f"cannot open the storage {url or file}: {cause}") from None


class Study:
    def __init__(
        self,
        storage: optuna.storages.BaseStorage,
        name: str,
        space: Space,
        goal: Goal,
        method: Method,
    ) -> None:
        self._storage, self._name, self._space = storage, name, space
        self._goal, self._method = goal, method
        asha = optuna.pruners.SuccessiveHalvingPruner(
            min_resource=method.grace, reduction_factor=method.reduction
        )
        self._study = optuna.create_study(
            storage=storage,
            study_name=name,
            direction="minimize" if goal.mode == "min" else "maximize",
            pruner=asha if method.pruner == "asha" else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        self._open: dict[int, optuna.Trial] = {}
        # Shuffled, so that part of a grid is a fair sample, and ASHA meets no trend.
        self._grid = list(range(grid_size(space) if method.sampler == "grid" else 0))
        random.Random(method.seed).shuffle(self._grid)

    def load(self) -> list[Trial]:
        study_id = self._storage.get_study_id_from_name(self._name)
        trials = []
        for stored in self._study.get_trials(deepcopy=False):
            notes = stored.user_attrs.get("dshost", {})
            trial = Trial(stored.number, dict(stored.params), step=notes.get("step", 0))
            trial.values = dict(stored.intermediate_values)
            if stored.state.is_finished():
                trial.state, trial.error = notes.get("state", "failed"), notes.get("error", "")
            else:
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(
                    study_id, stored.number
                )
                # A kill may have come between two of its values.
                trial.params = self._sample(optuna.Trial(self._study, trial_id))
            trials.append(trial)
        return trials

    def ask(self) -> Trial:
        asked = self._study.ask()
        return Trial(asked.number, self._sample(asked))

    def record(self, trial: Trial, validation: int, step: int, value: float) -> None:
        """A resumed trial repeats what came after its checkpoint. The first report stands."""
        if validation not in trial.values:
            trial.values[validation] = value
            self._open[trial.number].report(value, validation)
        # After the value: a trial that ends at its stored step is taken to have its score.
        if step > trial.step:
            trial.step = step
            self._open[trial.number].set_user_attr("dshost", {"step": step})

    def should_prune(self, trial: Trial) -> bool:
        return self._open[trial.number].should_prune()

    def tell(self, trial: Trial) -> None:
        if trial.state == "diverged" and all(map(math.isfinite, trial.values.values())):
            self.record(trial, max(trial.values, default=0) + 1, trial.step, math.nan)
        told = self._open.pop(trial.number)
        told.set_user_attr(
            "dshost", {"step": trial.step, "state": trial.state, "error": trial.error}
        )
        if trial.state == "finished":
            self._study.tell(told, self._goal.score_of(trial))
        else:
            # TPE ignores failed trials, and would keep returning to where they diverge.
            is_failed = trial.state == "failed"
            self._study.tell(told, state=TrialState.FAIL if is_failed else TrialState.PRUNED)

    def delete(self) -> None:
        optuna.delete_study(study_name=self._name, storage=self._storage)

    def _sample(self, asked: optuna.Trial) -> Point:
        self._open[asked.number] = asked
        self._study.sampler = self._sampler_for(asked.number)
        point: Point = {}
        for key, each in self._space.items():
            if isinstance(each, Choice):
                point[key] = asked.suggest_categorical(key, each.values)
            elif isinstance(each, Integers):
                values = each.values
                point[key] = int(asked.suggest_int(key, values[0], values[-1], step=values.step))
            else:
                point[key] = float(asked.suggest_float(key, each.low, each.high, log=each.log))
        return point

    def _sampler_for(self, number: int) -> BaseSampler:
        """Seeded for each trial, or a resumed search would draw its first values again."""
        if self._method.sampler == "grid":
            return GridPoint(self._space, self._grid[number])
        seed = random.Random(f"{self._method.seed}/{number}").getrandbits(32)
        return TPESampler(seed=seed) if self._method.sampler == "tpe" else RandomSampler(seed=seed)
