"""Trials as lines of text that fit a terminal."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence

from dshost.tune.space import Value
from dshost.tune.trial import ENDED, Goal, Trial

GAP = "  "
WIDEST_CELL = 24
STEP_COLUMN, FIRST_PARAM_COLUMN = 2, 4


def compact(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    is_plain = isinstance(value, str) and value.isprintable() and value.split() == [value]
    return str(value) if is_plain else printable(json.dumps(value, ensure_ascii=False))


def printable(text: str) -> str:
    """Nobody's text may move the cursor."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def width_of(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(each) in "WF" for each in text)
    return len(text) + wide - sum(unicodedata.combining(each) != 0 for each in text)


def clip(text: str, width: int) -> str:
    if width_of(text) <= width:
        return text
    text = text[: 2 * width]
    while text and width_of(text) >= width:
        text = text[:-1]
    return text + "~"


def tally(trials: Sequence[Trial], planned: int) -> str:
    states = Counter(trial.state for trial in trials)
    ended = sum(states[state] for state in ENDED)
    counts = [f"{states[state]} {state}" for state in ("running", *ENDED) if states[state]]
    return f"{ended}/{max(planned, len(trials))} trials" + ": " * bool(counts) + ", ".join(counts)


def table(trials: Sequence[Trial], goal: Goal, width: int, height: int) -> list[str]:
    """What does not fit goes: the worst ended trials; the step, then parameters from the right."""
    if not trials or height < 3:
        return []
    shown = list(trials)
    if len(shown) >= height:
        by_interest = sorted(goal.ranked(trials), key=lambda trial: trial.has_ended)
        shown = sorted(by_interest[: height - 2], key=lambda trial: trial.number)
    keys, best = sorted(trials[0].params), goal.best_of(trials)
    rows = [["trial", "state", "step", printable(goal.metric), *keys]]
    for trial in shown:
        score = goal.score_of(trial)
        rows.append(
            [
                f"{'*' if trial is best else ''}{trial.number}",
                trial.state,
                str(trial.step) if trial.step else "-",
                "-" if score is None else compact(score),
                *(compact(trial.params.get(key)) for key in keys),
            ]
        )
    columns = [
        align(column, left=index == 1) for index, column in enumerate(zip(*rows, strict=True))
    ]
    for index in (STEP_COLUMN, *range(len(columns) - 2, FIRST_PARAM_COLUMN - 2, -1)):
        if width_of(GAP.join(column[0] for column in columns)) > width:
            del columns[index]
    lines = [GAP.join(cells).rstrip() for cells in zip(*columns, strict=True)]
    if len(shown) < len(trials):
        lines.append(f"and {len(trials) - len(shown)} more")
    return [clip(line, width) for line in lines]


def align(cells: Sequence[str], left: bool) -> list[str]:
    clipped = [clip(cell, WIDEST_CELL) for cell in cells]
    widest = max(map(width_of, clipped))
    padded = [(cell, " " * (widest - width_of(cell))) for cell in clipped]
    return [cell + pad if left else pad + cell for cell, pad in padded]
