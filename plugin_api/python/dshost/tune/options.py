"""The command line of dshost-tune."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from dshost.tune.errors import UsageError
from dshost.tune.storage import VARIABLE, StorageUrl

USAGE = "dshost-tune --space FILE --trials N --dir DIR [OPTION...] -- DSHOST_ARGS"
EPILOG = """\
A space file holds options and their distributions:
  {"optim.lr": {"loguniform": [1e-4, 1e-1]}, "model.dropout": {"uniform": [0, 0.5]},
   "batch-size": {"int": [32, 128, 32]}, "optim.name": {"choice": ["adamw", "sgd"]}}

Run the same command again to resume. DIR/best.json is valid as dshost's --config.
It needs Optuna: pip install 'dshost[tune]', or 'dshost[ray]' for --backend ray.
"""
HIGHER_IS_BETTER = re.compile(r"(?<![a-z])(acc|accuracy|auc|f1|precision|recall|reward)(?![a-z])")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nusage: {USAGE}")


def whole(least: int, most: int = 1_000_000) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number in {least}..{most}")
        return int(text)

    return parse


def share(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or float(text) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1, such as 0.9")
    return float(text)


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def make_parser() -> Parser:
    parser = Parser(
        prog="dshost-tune",
        usage=USAGE,
        description="Searches for the hyperparameters that give a dshost run its best metric.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("the search").add_argument
    add(
        "--space",
        type=path,
        required=True,
        metavar="FILE",
        help="the options to vary and their distributions, in JSON or YAML",
    )
    add("--dir", type=path, required=True, help="the folder for the search and its trials")
    add(
        "--trials",
        type=whole(1),
        metavar="N",
        help="the total number of trials; required unless --sampler is grid",
    )
    add(
        "--metric",
        default="val/loss",
        metavar="NAME",
        help="the validation metric to optimise (default: val/loss)",
    )
    add(
        "--mode",
        choices=("min", "max"),
        help="whether a lower or a higher metric is better (default: min)",
    )
    add(
        "--score",
        choices=("last", "best"),
        default="last",
        help="whether a trial's last or best validation is its score (default: last)",
    )
    add(
        "--sampler",
        choices=("tpe", "random", "grid"),
        default="tpe",
        help="how each trial's values are chosen (default: tpe)",
    )
    add(
        "--seed",
        type=whole(0, 2**32),
        default=0,
        metavar="N",
        help="the sampler's random seed (default: 0)",
    )
    add(
        "--pruner",
        choices=("asha", "none"),
        default="asha",
        help="asha stops unpromising trials early, and none never does (default: asha)",
    )
    add(
        "--grace",
        type=whole(1),
        default=1,
        metavar="N",
        help="validations before ASHA first compares trials (default: 1)",
    )
    add(
        "--reduction",
        type=whole(2),
        default=3,
        metavar="N",
        help="at each comparison, ASHA keeps the best 1 in N trials (default: 3)",
    )
    add(
        "--storage",
        metavar="URL",
        help=f"Optuna's database (default: ${VARIABLE}, or SQLite in DIR)",
    )

    add = parser.add_argument_group("how it runs; these may change on resuming").add_argument
    add(
        "--backend",
        choices=("optuna", "ray"),
        default="optuna",
        help="optuna runs trials on this machine, and ray through Ray Tune (default: optuna)",
    )
    add("--ray-address", metavar="ADDRESS", help="the Ray cluster to join (default: $RAY_ADDRESS)")
    add(
        "--parallel",
        type=whole(1, 1000),
        default=1,
        metavar="N",
        help="how many trials run at once (default: 1)",
    )
    add(
        "--cpus-per-trial",
        type=whole(1),
        metavar="N",
        help="CPU cores for each trial (default: an equal share)",
    )
    add(
        "--gpus-per-trial",
        type=whole(1, 1024),
        metavar="N",
        help="GPUs for each trial (default: one per rank, if it uses CUDA)",
    )
    add(
        "--gpu-free",
        type=share,
        default=0.9,
        metavar="X",
        help="start a trial once this fraction of its GPUs' memory is free (default: 0.9)",
    )
    add(
        "--keep",
        type=whole(1),
        metavar="N",
        help="keep only the N best trials' checkpoints (default: all)",
    )
    add("--no-test", action="store_true", help="do not test the best trial")
    return parser


def parse_options(words: Sequence[str]) -> argparse.Namespace:
    split = words.index("--") if "--" in words else len(words)
    options, unknown = make_parser().parse_known_args(words[:split])
    if unknown:
        # Only the name: the value may be a secret that was meant for dshost.
        name = StorageUrl(unknown[0].partition("=")[0])
        raise UsageError(f"unknown argument '{name}'; dshost's own arguments go after --")
    options.arguments = words[split + 1 :]
    if options.trials is None and options.sampler != "grid":
        raise UsageError("say how many trials to run with --trials N")
    if options.mode is None and HIGHER_IS_BETTER.search(options.metric.lower()):
        raise UsageError(f"higher is probably better for {options.metric}; say --mode max or min")
    options.mode = options.mode or "min"
    if options.ray_address and options.backend != "ray":
        raise UsageError("--ray-address needs --backend ray")
    return options


def without_storage(words: Sequence[str]) -> list[str]:
    split = words.index("--")
    own = [
        word
        for before, word in zip(["", *words], words[:split], strict=False)
        if before != "--storage" and word.partition("=")[0] != "--storage"
    ]
    return [*own, *words[split:]]
