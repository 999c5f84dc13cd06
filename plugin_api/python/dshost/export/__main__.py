"""dshost-export FILE.py:FACTORY -o MODEL.pt2"""

import argparse
import inspect
import json
import logging
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from dshost.errors import UsageError
from dshost.export.refusal import Refusal, line_of, log
from dshost.factory import load_factory


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, such as max-epochs=10")
    try:
        parsed = json.loads(value)
    except ValueError:
        parsed = value
    return name, int(parsed) if isinstance(parsed, float) and parsed.is_integer() else parsed


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dshost-export",
        description="Compiles a PyTorch model for dshost to train. FACTORY, a class or a function "
        "without arguments, gives the model, or a dict of arguments for dshost.export.export.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("factory", metavar="FILE.py:FACTORY", help="the model, such as model.py:MyModule")
    add("-o", "--output", required=True, metavar="MODEL.pt2", help="the file to write")
    add("--data", metavar="DIR", help="also write the data loaders' samples to this folder")
    add(
        "--precision",
        dest="precisions",
        action="append",
        choices=("fp32", "bf16", "fp16"),
        help="a precision to compile for; repeatable, and runs use the first (default: fp32)",
    )
    add("--device", choices=("cpu", "cuda"), help="the device to compile for (default: cpu)")
    add(
        "--cpu",
        metavar="LEVEL",
        help="the instruction set to compile for: x86-64-v2, -v3 or -v4 (default: the highest that "
        "this machine has)",
    )
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a default for max-epochs, max-steps, accumulate, devices or clip-norm; repeatable",
    )
    add(
        "--ignore",
        action="append",
        metavar="HOOK",
        help="export without this Lightning hook; with --data, 'augmentation' stores one random "
        "draw of each sample, and 'sampler' drops the loader's sampler; repeatable",
    )
    add("--verbose", action="store_true", help="show the traceback of an error")
    return parser


def _run(options: argparse.Namespace) -> None:
    try:
        from torch import nn

        from dshost.export.exporter import export
    except ModuleNotFoundError as error:
        raise Refusal(f"{error.name} is not installed", "Install dshost[export].") from error

    factory = load_factory(options.factory)
    line = line_of(factory.__init__ if inspect.isclass(factory) else factory)
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        fix = "Name a function without arguments that builds the model."
        raise Refusal(f"the factory cannot be called: {error}", fix, line) from error
    made = factory()
    arguments = dict(made) if isinstance(made, Mapping) else {"model": made}
    known = inspect.signature(export).parameters.keys()
    if not isinstance(arguments.get("model"), nn.Module) or not arguments.keys() <= known:
        problem = "the factory must return a module, or a dict with 'model'"
        raise Refusal(problem, f"Such a dict's keys are: {', '.join(known)}.", line)

    arguments |= {name: x for name, x in vars(options).items() if name in known and x is not None}
    arguments["settings"] = dict(arguments.get("settings") or {}) | dict(options.set)
    export(**arguments)


def main() -> int:
    options = _parser().parse_args()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("dshost-export: %(label)s%(message)s"))
    handler.addFilter(_label)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        _run(options)
    except (Refusal, UsageError) as refusal:
        if options.verbose:
            traceback.print_exc()
        log.error("%s", refusal)
        return 2
    except OSError as error:
        if options.verbose:
            traceback.print_exc()
        log.error("%s", error)
        return 1
    return 0


def _label(record: logging.LogRecord) -> bool:
    record.label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
    return True


if __name__ == "__main__":
    sys.exit(main())
