"""dshost-wandb: follows a run or a search into Weights & Biases."""

import argparse
import importlib.util
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

from dshost.wandb.source import Record, RunFiles, UsageError, is_in_use, parse_object, read_bytes

POLL_SECONDS = 1
# So that it can be started together with the run.
START_SECONDS = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="dshost-wandb",
        description="Sends a live or finished run, or every trial of a search, to Weights & "
        "Biases. Log in with `wandb login` or WANDB_API_KEY.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("directory", metavar="RUN_DIR", type=Path, help="a run's directory, or a search's")
    add("--project", help="the W&B project (default: $WANDB_PROJECT, or dshost)")
    add("--entity", help="the W&B user or team (default: $WANDB_ENTITY, or you)")
    add("--group", help="the W&B group (default: for a search's trials, the search's name)")
    add(
        "--name",
        help="the run's name, or for a search the prefix of its trials' names "
        "(default: the directory's name)",
    )
    add(
        "--offline",
        action="store_true",
        help="write files for `wandb sync`, as WANDB_MODE=offline does",
    )
    add("--dir", type=Path, help="the folder for W&B's files (default: each run's directory)")
    add(
        "--wait",
        action="store_true",
        help="wait for a run to begin, and follow it until it finishes",
    )
    return parser.parse_args()


def is_search(directory: Path) -> bool:
    return (directory / "search.json").is_file()


def wait_for_start(directory: Path, patient: bool, stop: threading.Event) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not (is_search(directory) or RunFiles(directory).run_id() or stop.wait(0.1)):
        is_late = time.monotonic() > deadline and not is_in_use(directory)
        if directory.is_file() or (is_late and not patient):
            raise UsageError(
                f"{directory} holds no training run or search; to wait for one, pass --wait"
            )


def group_of(search: Path) -> str | None:
    name = parse_object(read_bytes(search / "search.json")).get("name")
    return f"{search.name}-{name}"[-128:] if name else search.name if is_search(search) else None


def is_the_end(ending: Record | None, patient: bool) -> bool:
    return ending is not None and (not patient or ending.get("status") == "finished")


def follow(arguments: argparse.Namespace, stop: threading.Event) -> None:
    directory = arguments.directory.resolve()
    wait_for_start(directory, arguments.wait, stop)

    import wandb

    from dshost.wandb.follower import Follower, Target, say

    settings = wandb.setup().settings
    if settings.mode == "disabled":
        raise UsageError("W&B is disabled; unset WANDB_MODE, or run `wandb enabled`")
    searching = is_search(directory)
    search = directory if searching else directory.parent.parent
    target = Target(
        offline=arguments.offline or settings.mode in ("offline", "dryrun"),
        project=arguments.project or settings.project or "dshost",
        entity=arguments.entity or settings.entity,
        group=arguments.group or settings.run_group or group_of(search),
        name=arguments.name or settings.run_name,
        folder=arguments.dir and arguments.dir.resolve(),
    )
    followers = {} if searching else {directory: Follower(directory, target)}
    try:
        while not stop.is_set():
            # A search has a lock and a summary too. Once it has ended, no trial can come.
            ending = RunFiles(directory).ending() if searching else None
            for trial in sorted(directory.glob("trials/[0-9]*")) if searching else ():
                name = f"{target.name or directory.name}-{trial.name}"
                followers.setdefault(trial, Follower(trial, replace(target, name=name)))
            for follower in followers.values():
                follower.poll()
            if not searching:
                ending = followers[directory].ending
            if is_the_end(ending, arguments.wait) and all(
                each.ending or not each.files.run_id() for each in followers.values()
            ):
                return say(f"{'the offline run' if target.offline else 'W&B'} is up to date")
            stop.wait(POLL_SECONDS)
    except wandb.Error as error:
        raise OSError(f"W&B: {error}") from None
    finally:
        for follower in followers.values():
            follower.close()


def main() -> None:
    arguments = parse_arguments()
    stop = threading.Event()

    def ask_to_stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, ask_to_stop)
    try:
        if importlib.util.find_spec("wandb") is None:
            raise UsageError("W&B's client is missing; run `pip install 'dshost[wandb]'`")
        follow(arguments, stop)
    except (UsageError, OSError) as error:
        print(f"dshost-wandb: error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    sys.exit(130 if stop.is_set() else 0)


if __name__ == "__main__":
    main()
