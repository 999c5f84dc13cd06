"""A search from beginning to end: check it, open it, run it, conclude it."""

import os
import time
from argparse import Namespace
from dataclasses import asdict, replace
from functools import partial

from optuna.exceptions import StorageInternalError

from dshost.tune.best import test_best, write_best
from dshost.tune.check import changes_since, check_space
from dshost.tune.command import Command, Settings, as_flags
from dshost.tune.directory import SearchDirectory
from dshost.tune.display import Display
from dshost.tune.errors import FINISHED, QUIT, STOPPED, SearchError, UsageError
from dshost.tune.local import TICK, LocalRunner
from dshost.tune.process import lock_trial
from dshost.tune.search import Plan, Search
from dshost.tune.signals import StopSignals
from dshost.tune.slots import Needs, check_needs
from dshost.tune.space import Space, canonical, extremes, read_space
from dshost.tune.storage import StorageUrl
from dshost.tune.study import Method, Study, grid_size, open_storage
from dshost.tune.trial import Goal


def drive(options: Namespace, url: StorageUrl | None) -> int:
    """Returns the exit status. Whatever can be refused is, before anything is written."""
    command = Command.parse(options.arguments)
    if options.gpus_per_trial:
        command = command.with_defaults({"devices": options.gpus_per_trial})
    space = read_space(options.space)
    settings = check_space(space, options.space, command)
    goal = Goal(options.metric, options.mode, options.score)
    method = Method(options.sampler, options.seed, options.pruner, options.grace, options.reduction)
    list_changes = partial(changes_since, settings, space, command)
    plan = Plan(space, goal, count_trials(options, space), options.keep, list_changes)
    needs = needs_of(options, space, settings)
    address = options.backend == "ray" and (options.ray_address or os.environ.get("RAY_ADDRESS"))
    if not address:
        check_needs(needs)
    definition = {
        **asdict(goal),
        **asdict(method),
        "storage": str(url) if url else None,
        "space": {key: dimension.to_json() for key, dimension in space.items()},
        "settings": {key: value for key, value in settings.items() if canonical(key) not in space},
    }
    command = keeping_best(command.for_trials(settings), settings, goal)

    directory = SearchDirectory(options.dir)
    name = directory.name_for(definition)
    study = Study(open_storage(url, directory.database), name, space, goal, method)
    directory.begin(name, definition)
    search = Search(plan, study, directory, Display(goal, plan.trials), StopSignals())
    search.signals.install()
    try:
        take_over(search)
        if options.backend == "optuna":
            LocalRunner(search, command, needs).run()
        elif search.has_next:
            from dshost.tune.ray.backend import run_on_ray

            run_on_ray(search, command, needs, address or None)
    except StorageInternalError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise SearchError(f"the storage failed: {cause}; the same command resumes") from None
    finally:
        search.display.close(search.trials)

    if search.hopeless:
        moved = directory.set_aside()
        study.delete()
        raise type(search.hopeless)(f"{search.hopeless}\nThe trials' logs are in {moved}")
    try:
        status = conclude(search, command, None if address else needs, tests=not options.no_test)
    except SearchError:
        directory.end("failed")
        raise
    directory.end("finished" if status == FINISHED else "stopped")
    return status


def count_trials(options: Namespace, space: Space) -> int:
    if options.sampler != "grid":
        return int(options.trials)
    size = grid_size(space)
    return min(options.trials or size, size)


def needs_of(options: Namespace, space: Space, settings: Settings) -> Needs:
    counts = extremes(space["devices"]) if "devices" in space else []
    ranks = max([settings["devices"], *(each for each in counts if isinstance(each, int))])
    gpus = options.gpus_per_trial or (ranks if settings["accelerator"] == "cuda" else 0)
    return Needs(options.parallel, options.cpus_per_trial, gpus, options.gpu_free, ranks)


def keeping_best(command: Command, settings: Settings, goal: Goal) -> Command:
    """The weights that a trial is scored by must still be there when it is tested."""
    if goal.score == "last":
        return command
    if "ckpt" in settings["no-plugin"]:
        raise UsageError("--score best needs the ckpt plugin, to keep each trial's best weights")
    top_k = max(1, settings.get("ckpt.top-k", 1))
    flags = as_flags({"ckpt.monitor": goal.metric, "ckpt.mode": goal.mode, "ckpt.top-k": top_k})
    return replace(command, arguments=(*command.arguments, *flags))


def take_over(search: Search) -> None:
    """The trials of a driver that was killed may still be saving."""
    if search.trials:
        ended = sum(trial.has_ended for trial in search.trials)
        search.display.say(f"resuming {search.directory.path}, where {ended} trials have ended")
    for trial in search.trials:
        while (lock := lock_trial(search.directory.trial(trial.number))) is None:
            if search.is_stopping:
                return
            search.display.status(f"waiting for trial {trial.number} to save and exit")
            search.display.refresh(search.trials)
            time.sleep(TICK)
        lock.close()
        search.publish(trial)
    search.display.status("")
    search.drop_checkpoints()


def conclude(search: Search, command: Command, needs: Needs | None, tests: bool) -> int:
    best = search.plan.goal.best_of(search.trials)
    if best is not None:
        write_best(search, best, command)
    if search.is_complete:
        if best is None:
            first = search.trials[0].error
            raise SearchError(f"every trial failed or diverged; the first: {first}")
        if not tests or test_best(search, best, command, needs):
            return FINISHED
    if search.changes:
        raise UsageError(
            "\n  ".join(["a config file or plugin has changed under the search:", *search.changes])
            + "\nUndo the changes, and run the same command to resume"
        )
    search.display.say("stopped; run the same command to resume")
    return QUIT if search.signals.quit else STOPPED
