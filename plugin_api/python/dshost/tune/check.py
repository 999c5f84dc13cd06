"""Has dshost check a space against the plugins' manifests, before a trial starts."""

import re
from pathlib import Path

from dshost.tune.command import RESERVED, Command, Settings, as_text
from dshost.tune.directory import changed_settings
from dshost.tune.errors import UsageError
from dshost.tune.space import Point, Range, Space, canonical, extremes

NOT_SETTINGS = {
    "model": "search each model by itself",
    "config": "search the settings that differ between the files",
    "plugin-dir": "give it among dshost's arguments",
}


def check_space(space: Space, file: Path, command: Command) -> Settings:
    """Tries each bound and choice, the rest at their first value. Returns the first's own."""
    for key in space:
        if reason := (RESERVED | NOT_SETTINGS).get(key):
            raise UsageError(f"{file}: {key!r} cannot be searched: {reason}")
    first = first_point(space)
    try:
        settings = command.resolve_own(first)
    except UsageError as error:
        raise blame(str(error), first, file, command) from None
    if settings.get("max-time") is not None:
        raise UsageError(f"leave max-time out of the config file: {RESERVED['max-time']}")

    for key, dimension in space.items():
        check_recorded(key, first, settings, file)
        for index, value in enumerate(extremes(dimension)[1:], start=1):
            point = first | {key: value}
            try:
                resolved = command.resolve(point)
            except UsageError as error:
                if isinstance(dimension, Range) and index == 2:
                    problem = 'takes only whole numbers; use "int" or "choice"'
                else:
                    problem = f"cannot be {as_text(value)!r}: {error}"
                raise UsageError(f"{file}: {key!r} {problem}") from None
            check_recorded(key, point, resolved, file)
    return settings


def changes_since(settings: Settings, space: Space, command: Command) -> list[str]:
    """Each trial reads the config files and plugins anew, and they may be edited meanwhile."""
    try:
        return changed_settings(settings, command.resolve_own(first_point(space)))
    except UsageError as error:
        return [f"dshost refuses its arguments: {error}"]
    except OSError:
        return []  # dshost itself is gone, which the next trial's start reports


def first_point(space: Space) -> Point:
    return {key: extremes(dimension)[0] for key, dimension in space.items()}


def blame(error: str, point: Point, file: Path, command: Command) -> UsageError:
    """Tells a fault of the space from one of the command, which alone may lack a needed option."""
    try:
        command.resolve({})
    except UsageError as own:
        if str(own) == error:
            return UsageError(f"dshost refuses its arguments: {error}")
    words = set(re.findall(r"\w[\w.-]*\w", error.partition(";")[0]))
    named = [key for key in point if key in words]
    named = named or [key for key, value in point.items() if repr(value) in error]
    return UsageError(f"{file}: {named[0]!r}: {error}" if named else f"{file}: {error}")


def check_recorded(key: str, point: Point, settings: Settings, file: Path) -> None:
    if key in ("plugin", "no-plugin"):
        return
    # A model with several optimizers records optim.lr as optim.NAME.lr.
    scope, _, name = key.partition(".")
    spelling = re.escape(key)
    if scope in ("optim", "sched"):
        spelling = rf"{scope}\.([^.]+\.)?{re.escape(name)}"
    values = [value for each, value in settings.items() if re.fullmatch(spelling, canonical(each))]
    if not values:
        raise UsageError(
            f"{file}: {key!r} cannot be searched: it is a secret or applies to one invocation "
            "only, and a search records every value"
        )
    if point[key] is None and "none" in values:
        raise UsageError(
            f"{file}: {key!r} is a text option, which null cannot unset; give a string"
        )
