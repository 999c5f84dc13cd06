"""FILE.py:NAME, and the names by which a Python model's results enter a run."""

import importlib.util
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dshost.errors import UsageError

_SPLIT_PREFIX = {"train": "train(ing)?", "val": "val(id(ation)?)?", "test": "test", "predict": "$^"}


def load_factory(reference: str) -> Any:
    """Imports the file, and returns its class or function of that name."""
    file, _, name = reference.rpartition(":")
    path = Path(file).absolute()
    spec = importlib.util.spec_from_file_location(path.stem, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        problem = (
            f"{file} is not a Python file" if file else f"'{reference}' names no class or function"
        )
        raise UsageError(f"{problem}\nWrite FILE.py:FACTORY, such as model.py:MyModule.")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # its neighbours, as `python FILE.py` finds them
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    factory = getattr(module, name, None)
    if not callable(factory):
        own = [key for key, x in vars(module).items() if getattr(x, "__module__", "") == path.stem]
        raise UsageError(f"{file} has no function or class '{name}'\nIt has: {', '.join(own)}.")
    return factory


def metric_name(split: str, logged: str) -> str:
    """dshost puts the split before a name, so `val_acc` is `acc` here and `val/acc` in the run."""
    prefix = _SPLIT_PREFIX[split]
    return re.sub(f"^{prefix}[_/]|[_/]{prefix}$", "", logged, count=1)


def named_predictions(output: Any) -> dict[str, Any]:
    if isinstance(output, Mapping):
        return {str(name): value for name, value in output.items()}
    if isinstance(output, tuple | list):
        return {str(position): value for position, value in enumerate(output)}
    return {"output": output}
