"""Unpickles without importing or calling anything: every object is only a record of its making."""

import pickle
from collections.abc import Iterable
from typing import IO, Any


class Record(type):
    """Stands for a class or a function that a pickle names, or for what calling one would give.

    It is itself a class, because a pickle may go on to make an instance of anything: a nested
    class, for one, arrives as the result of a call to getattr.
    """

    name: str  # of the class or the function, with its module
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]  # if it is a mapping

    def __call__(cls, /, *arguments: Any, **_: Any) -> "Record":
        return record(cls.name, arguments)

    def __setitem__(cls, key: Any, value: Any) -> None:
        cls.entries[key] = value

    def __setstate__(cls, _: Any) -> None:
        pass

    def extend(cls, _: Iterable[Any]) -> None:
        pass

    add = append = extend


def record(name: str, arguments: tuple[Any, ...] = ()) -> Record:
    members = {"name": name, "arguments": arguments, "entries": {}, "__new__": Record.__call__}
    return Record("Recorded", (), members)


class InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # takes any string of Python 2's
        self.storages: list[Any] = []  # the references to them

    def find_class(self, module: str, name: str, /) -> Record:
        return record(f"{module}.{name}")

    def persistent_load(self, reference: Any, /) -> Any:
        if reference[0] == "module":  # the legacy format keeps a module's class with its source
            return reference[1]
        self.storages.append(reference)
        return reference


def entries_of(value: Any) -> dict[Any, Any]:
    """Of a mapping of any class. Anything else has none."""
    if not isinstance(value, Record):
        return value if isinstance(value, dict) else {}
    if value.name == "collections.OrderedDict" and value.arguments:  # as Python 2 wrote it
        return dict(value.arguments[0])
    return value.entries
