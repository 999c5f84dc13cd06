"""dshost-convert CHECKPOINT -o WEIGHTS.safetensors"""

import argparse
import sys
from pathlib import Path


def _say(message: str) -> None:
    print(f"dshost-convert: {message}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(
        "dshost-convert",
        description="Takes the weights out of a Lightning .ckpt or a .pt state dict, for "
        "`dshost --init-from`. It runs no code from the file.",
        allow_abbrev=False,
    )
    parser.add_argument("checkpoint", type=Path, help="the .ckpt or .pt file to read")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="WEIGHTS.safetensors",
        help="the file to write",
    )
    parser.add_argument(
        "--key", help="the file's key that holds the weights (default: state_dict or model)"
    )
    parser.add_argument(
        "--prefix", default="", help="keep only the names with this prefix, and remove it from them"
    )
    options = parser.parse_args()
    try:
        from dshost.convert.state_dicts import ConversionError, convert
    except ModuleNotFoundError as error:
        _say(f"error: {error.name} is not installed. Install dshost[export].")
        return 2

    try:
        left_out = convert(options.checkpoint, options.output, options.key, options.prefix)
    except ConversionError as error:
        _say(f"error: {error}")
        return 2
    except OSError as error:
        _say(f"error: {error}")
        return 1
    if left_out:
        _say(f"left out: {', '.join(left_out)}")
    _say(f"wrote the weights to {options.output}; optimizer state and progress are not included")
    return 0


if __name__ == "__main__":
    sys.exit(main())
