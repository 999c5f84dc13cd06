"""What a search leaves of its best trial: its settings, and a test of its weights."""

import json
import time

from dshost.tune.command import Command
from dshost.tune.directory import write_json
from dshost.tune.errors import FINISHED, USAGE, SearchError
from dshost.tune.local import TICK
from dshost.tune.process import Ending, TrialProcess, numbers, wait_for_lock
from dshost.tune.search import Search
from dshost.tune.slots import Needs, Slot, Slots
from dshost.tune.table import compact
from dshost.tune.trial import Trial


def write_best(search: Search, best: Trial, command: Command) -> None:
    goal, run_dir = search.plan.goal, search.directory.trial(best.number)
    settings = json.loads((run_dir / "config.json").read_bytes())
    write_json(search.directory.best, command.for_one_run(settings))
    search.display.say(
        f"best: trial {best.number}  {goal.metric} {compact(goal.score_of(best))}  "
        + search.display.params_of(best)
    )
    search.display.say(f"its run: {run_dir}")
    search.display.say(f"its settings, for --config: {search.directory.best}")


def test_best(search: Search, best: Trial, command: Command, needs: Needs | None) -> bool:
    """Returns False if a signal came first. Without `needs` it takes what this machine has."""
    summary = search.directory.trial(best.number) / "test" / "summary.json"
    earlier = json.loads(summary.read_bytes()) if summary.exists() else {}
    if earlier.get("status") == "finished":
        ending: Ending | None = Ending(FINISHED, metrics=numbers(earlier["metrics"]))
    else:
        ending = run_test(search, best, command, needs)
    if ending is None or (ending.status != FINISHED and search.is_stopping):
        return False
    if ending.status == FINISHED:
        results = (f"{name} {compact(value)}" for name, value in ending.metrics.items())
        search.display.say("its test: " + "  ".join(results))
    elif ending.status == USAGE and "no test samples" in ending.error:
        search.display.say("it was not tested, since there are no test samples")
    else:
        raise SearchError(
            f"the search is complete, but the best trial's test is not: {ending.error}"
        )
    return True


def run_test(search: Search, best: Trial, command: Command, needs: Needs | None) -> Ending | None:
    slots = Slots(needs) if needs else None
    while (slot := slots.take() if slots else Slot()) is None and not search.is_stopping:
        search.display.status("waiting for a GPU's memory to be free")
        time.sleep(TICK)
    if slot is None or search.is_stopping:
        return None
    run_dir = search.directory.trial(best.number)
    values = best.params | ({"resume": "best"} if search.plan.goal.score == "best" else {})
    process = TrialProcess(command, values, run_dir, wait_for_lock(run_dir), slot, verb="test")
    while not isinstance(ending := process.receive(TICK), Ending):
        if search.signals.quit:
            process.kill()
        elif search.is_stopping:
            process.stop()
    return ending
