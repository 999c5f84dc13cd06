"""Why a model cannot be exported, and where in the user's code."""

import inspect
import linecache
import logging
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

log = logging.getLogger("dshost.export")

_OWN = str(Path(__file__).parents[1])
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Refusal(Exception):
    """The model would not train in dshost as it does in Python."""

    def __init__(self, problem: str, fix: str, line: Line | None = None) -> None:
        source = linecache.getline(line.file, line.number).strip() if line else ""
        parts = [f"{line}: {problem}" if line else problem, source and f"    {source}", fix]
        super().__init__("\n".join(filter(None, parts)))
        self.line = line


def is_users(file: str) -> bool:
    return not file.startswith((_OWN, "<", *_INSTALLED)) and "-packages/" not in file


def _innermost(frames: Iterable[traceback.FrameSummary]) -> Line | None:
    """The user's innermost line, or for a model from a library, that library's."""
    lines = [Line(frame.filename, frame.lineno or 0) for frame in frames]
    # Whatever called the exporter is the user's too, but not at fault.
    start = next((i for i, line in enumerate(lines) if line.file.startswith(_OWN)), 0)
    inner = lines[start:][::-1]
    users = [line for line in inner if is_users(line.file)]
    libraries = [line for line in inner if "-packages/" in line.file and "/torch/" not in line.file]
    return next((line for line in users + libraries if not line.file.startswith(_OWN)), None)


def current_line() -> Line | None:
    return _innermost(traceback.extract_stack())


def line_that_raised(error: BaseException) -> Line | None:
    return _innermost(traceback.extract_tb(error.__traceback__))


def line_of(function: Any) -> Line | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Line(code.co_filename, code.co_firstlineno) if code else None


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


class Unavailable:
    """Stands for a value that a compiled step cannot have, and refuses whoever uses it."""

    def __init__(self, what: str, fix: str) -> None:
        self._complaint = (f"{what} does not exist in an exported model", fix)

    def _refuse(self, *_: object) -> Any:
        raise Refusal(*self._complaint, current_line())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __bool__ = __int__ = __float__ = __index__ = __len__ = __iter__ = __getitem__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __format__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __hash__ = object.__hash__
