"""Describes the program that a Trainer is part of, for `dshost status` and `dshost compare`."""

import contextlib
import itertools
import re
import sys
from pathlib import Path
from typing import Any

from dshost.trainer.restarts import digest
from dshost.trainer.state.description import describe_arguments

# host/base/host_files.hpp has the same word.
_HIDDEN = "SECRET"
_SECRET_NAME = re.compile(
    r"(token|passw(or)?d|passphrase|secret|credentials?|(api|access|secret|private|wandb).?key)$",
    re.IGNORECASE,
)
_PASSWORD_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_LONGEST_VALUE = 100
_TRAINER_ARGUMENTS = (
    *("max_steps", "max_epochs", "accumulate_grad_batches", "gradient_clip_val"),
    *("limit_train_batches", "val_check_interval", "check_val_every_n_epoch"),
)

_fits = itertools.count()
# The script may change its directory before it trains.
_first_directory = ""
with contextlib.suppress(FileNotFoundError):
    _first_directory = str(Path.cwd())


def describe(trainer: Any, options: list[str], names_its_directory: bool) -> dict[str, Any]:
    """`options` are those of DSHOST_OPTIONS."""
    settings = {f"trainer.{name}": str(getattr(trainer, name)) for name in _TRAINER_ARGUMENTS}
    for name, value in describe_arguments(trainer).items():
        if not _SECRET_NAME.search(name):
            key = name.replace("the datamodule's hparams", "datamodule")
            settings[_as_utf8(key)] = _shortened(_as_utf8(_PASSWORD_IN_ADDRESS.sub(_HIDDEN, value)))
    return {
        "module": type(trainer.lightning_module).__name__,
        "words": _command(),
        "directory": _as_utf8(_first_directory),
        "options": options,
        "names_its_directory": names_its_directory,
        "is_first_fit": trainer.state.fn == "fit" and next(_fits) == 0,
        "settings": settings,
    }


def _shortened(value: str) -> str:
    """A hyperparameter may be a whole vocabulary. The hash keeps two of them apart."""
    return value if len(value) <= _LONGEST_VALUE else f"{value[:40]}... ({digest(value)})"


def _as_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


def _command() -> list[str]:
    """Empty if no command would do the same again, as in a notebook."""
    program = getattr(sys.modules["__main__"], "__file__", "<stdin>")
    words = [sys.executable, *sys.orig_argv[1:]]
    if program == "<stdin>" or "ipykernel" in sys.modules or list(map(_as_utf8, words)) != words:
        return []
    return [_without_secret(word, before) for before, word in itertools.pairwise(["", *words])]


def _without_secret(word: str, before: str) -> str:
    if re.fullmatch(r"-[^=]+", before) and _SECRET_NAME.search(before) and word[:2] != "--":
        return _HIDDEN
    name, equals, _ = word.partition("=")
    if equals and _SECRET_NAME.search(name):
        return f"{name}={_HIDDEN}"
    return _PASSWORD_IN_ADDRESS.sub(_HIDDEN, word)
