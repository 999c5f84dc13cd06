"""The search space, and the file that it is written in."""

import difflib
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from dshost.tune.errors import UsageError

Value = bool | int | float | str | None
Point = dict[str, Value]

LARGEST_FILE = 1 << 20
MOST_CHOICES = 1000
DEEPEST = 8
KINDS = ("uniform", "loguniform", "int", "choice")
EXAMPLE = '{"optim.lr": {"loguniform": [1e-4, 1e-1]}}'
YAML_EXAMPLE = "optim.lr: {loguniform: [1e-4, 1e-1]}"
YAML_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
STRING_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"?|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    def to_json(self) -> dict[str, Any]:
        return {"loguniform" if self.log else "uniform": [self.low, self.high]}


@dataclass(frozen=True)
class Integers:
    values: range

    def to_json(self) -> dict[str, Any]:
        return {"int": [self.values[0], self.values[-1], self.values.step]}


@dataclass(frozen=True)
class Choice:
    values: tuple[Value, ...]

    def to_json(self) -> dict[str, Any]:
        return {"choice": list(self.values)}


Dimension = Range | Integers | Choice
Space = dict[str, Dimension]


class Pairs(tuple[tuple[str, Any], ...]):
    """An object with its duplicate keys."""


def canonical(key: str) -> str:
    return key.replace("_", "-")


def extremes(dimension: Dimension) -> Sequence[Value]:
    """Values such that, if dshost takes them all, it takes every other."""
    if isinstance(dimension, Choice):
        return dimension.values
    if isinstance(dimension, Integers):
        return [dimension.values[0], dimension.values[-1]]
    # An option for whole numbers would accept the bounds 16.0 and 128.0, but nothing between.
    return [dimension.low, dimension.high, math.nextafter(dimension.low, dimension.high)]


def read_space(path: Path) -> Space:
    document = parse(path)
    if not isinstance(document, Pairs) or not document:
        raise UsageError(f"{path} must hold an object of options, such as {EXAMPLE}")
    space: Space = {}
    for key, written in flatten(document):
        try:
            name = canonical(key).lstrip("-")
            if name in space:
                raise ValueError("is given twice; keep one")
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", name):
                raise ValueError("is not an option's name")
            space[name] = read_dimension(written)
        except ValueError as problem:
            raise UsageError(f"{path}: {key!r} {problem}") from None
    # Samplers draw in this order, and reordering the file must not change the search.
    return dict(sorted(space.items()))


def parse(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(LARGEST_FILE + 1)
        if len(raw) > LARGEST_FILE:
            raise UsageError(f"{path} is larger than 1 MiB, the limit for a space file")
        text = raw.decode(json.detect_encoding(raw))
        if is_yaml(path, text):
            return parse_yaml(text, path)
        return json.loads(STRING_OR_COMMENT.sub(blank_comment, text), object_pairs_hook=Pairs)
    except OSError as error:
        raise UsageError(f"cannot read the space file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8; save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}; write it like {EXAMPLE}") from None


def is_yaml(path: Path, text: str) -> bool:
    """By the rule for config files."""
    suffix = path.suffix.lower()
    looks_like_json = text.lstrip().startswith(("{", "/"))
    return suffix in (".yaml", ".yml") or (suffix != ".json" and not looks_like_json)


def parse_yaml(text: str, path: Path) -> Any:
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
                raise UsageError(
                    f"{path}:{event.start_mark.line + 1}: a space file has no aliases or tags; "
                    "write the value out, in quotes if it begins with * or !"
                )
        return from_yaml(yaml.compose(text, yaml.BaseLoader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UsageError(
            f"{place}: not valid YAML: {cause}; write one document like {YAML_EXAMPLE}, with "
            "quotes around text with special characters"
        ) from None


def from_yaml(node: Any) -> Any:
    """Keeps duplicate keys. PyYAML's own guesses would make 1e-4 text, `no` false and 010 eight."""
    if isinstance(node, yaml.MappingNode):
        return Pairs((str(key.value), from_yaml(value)) for key, value in node.value)
    if isinstance(node, yaml.SequenceNode):
        return [from_yaml(item) for item in node.value]
    if node is None or node.style:
        return node and node.value
    if JSON_NUMBER.fullmatch(node.value):
        return json.loads(node.value)
    return YAML_WORDS.get(node.value.lower(), node.value)


def blank_comment(match: re.Match[str]) -> str:
    """Keeps lines and columns where they are, for messages."""
    return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])


def flatten(pairs: Pairs, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Keys may be nested, as in config files."""
    for key, value in pairs:
        is_group = isinstance(value, Pairs) and any(isinstance(each, Pairs) for _, each in value)
        if is_group and prefix.count(".") < DEEPEST:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def read_dimension(written: Any) -> Dimension:
    if not isinstance(written, Pairs) or len(written) != 1:
        raise ValueError(f'needs exactly one of {", ".join(KINDS)}, as in {{"choice": [1, 2]}}')
    ((given, items),) = written
    kind = re.sub("[-_ ]", "", given.lower()).replace("integer", "int")
    if kind not in KINDS:
        close = difflib.get_close_matches(kind, KINDS, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(KINDS)}"
        raise ValueError(f"has the unknown distribution {given!r}; {advice}")
    if not isinstance(items, list):
        raise ValueError(f"needs a list in [ ] after {given!r}")
    if kind == "choice":
        return read_choice(items)
    return read_integers(items) if kind == "int" else read_range(items, log=kind == "loguniform")


def read_choice(items: list[Any]) -> Choice:
    if not 1 <= len(items) <= MOST_CHOICES:
        raise ValueError(f"has {len(items)} choices; it needs from 1 to {MOST_CHOICES}")
    for index, item in enumerate(items):
        if isinstance(item, list | Pairs):
            raise ValueError("can choose among numbers, text, true, false and null, not lists")
        if isinstance(item, float) and not math.isfinite(item):
            raise ValueError(f"has the choice {item}, which is not a finite number")
        if isinstance(item, str) and re.search("[\0\ud800-\udfff]", item):
            raise ValueError(f"has the choice {item!r}, which no command line can carry")
        if item in items[:index]:
            raise ValueError(f"has the choice {json.dumps(item)} twice; keep one")
    return Choice(tuple(items))


def read_range(items: list[Any], log: bool) -> Range:
    if len(items) != 2:
        raise ValueError('needs two numbers, [low, high]; for a list of values use "choice"')
    low, high = read_bounds(items)
    if log and low <= 0:
        raise ValueError(f"is loguniform, so its bounds must be above 0, which {low:g} is not")
    return Range(low, high, log)


def read_integers(items: list[Any]) -> Integers:
    if len(items) not in (2, 3):
        raise ValueError('needs [low, high] or [low, high, step]; for a list use "choice"')
    numbers = [*read_bounds(items[:2]), read_number(items[2]) if items[2:] else 1.0]
    if not all(number.is_integer() and abs(number) < 2**53 for number in numbers):
        raise ValueError('is "int", so it needs whole numbers below 2^53; or use "uniform"')
    low, high, step = map(int, numbers)
    if step < 1 or (high - low) % step != 0:
        raise ValueError(
            f'cannot get from {low} to {high} in steps of {step}; for a list use "choice"'
        )
    return Integers(range(low, high + 1, step))


def read_bounds(items: list[Any]) -> tuple[float, float]:
    low, high = map(read_number, items)
    if low > high:
        raise ValueError(f"has its bounds reversed; write [{high:g}, {low:g}]")
    if low == high:
        raise ValueError(f'has equal bounds; for one value write {{"choice": [{low:g}]}}')
    return low, high


def read_number(item: Any) -> float:
    """Text counts too: converters from YAML leave 1e-4 in quotes."""
    try:
        if not isinstance(item, bool) and math.isfinite(number := float(item)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"has {json.dumps(item)[:40]} where a finite number belongs")
