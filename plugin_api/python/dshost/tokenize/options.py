"""The command line."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

SPLITS = ("train", "val", "test", "predict")


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of {least} or more")
        return int(text)

    return parse


def _variable(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, such as enable_thinking=false")
    try:
        # Python's "False" would otherwise be a string, and so true.
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "dshost-tokenize",
        description="Turns text, chats, or prompts with completions into a data folder for "
        "`dshost llama`. A FILE is plain text, JSON lines, a JSON list or Parquet.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("train", nargs="+", type=Path, metavar="FILE", help="the files to train on")
    add(
        "--tokenizer",
        required=True,
        metavar="DIR",
        help="a Hugging Face model's folder or Hub name",
    )
    add("-o", "--output", type=Path, metavar="DATA", help="the folder to write")
    for split, purpose in (
        ("val", "files for validation"),
        ("test", "files for the test"),
        ("predict", "files of prompts for the model to answer"),
    ):
        add(f"--{split}", nargs="+", action="extend", type=Path, metavar="FILE", help=purpose)
    add(
        "--show",
        nargs="?",
        const=1,
        type=_at_least(1),
        metavar="N",
        help="print training document N (default: 1) and mark the tokens that the loss covers; "
        "-o is then optional",
    )
    add("--max-tokens", type=_at_least(2), metavar="N", help="cut longer documents to N tokens")
    add(
        "--workers", type=_at_least(1), metavar="N", help="worker processes (default: one per core)"
    )

    add = parser.add_argument_group("records").add_argument
    add(
        "--document",
        choices=("file", "paragraph", "line"),
        help="what makes one document in plain text (default: file; for --predict, line)",
    )
    add("--text-field", metavar="NAME", help="the field that holds a text (default: text)")
    add("--messages-field", metavar="NAME", help="the field that holds a chat (default: messages)")
    add(
        "--prompt-field",
        action="append",
        metavar="NAME",
        help="the field that holds a prompt (default: prompt); several are joined by a blank line",
    )
    add(
        "--completion-field",
        metavar="NAME",
        help="the field that holds the prompt's answer (default: completion)",
    )

    add = parser.add_argument_group("chats").add_argument
    add("--as-chat", action="store_true", help="put prompts and completions in the chat template")
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja file to use as the template")
    add(
        "--template-variable",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for the template, such as enable_thinking=false; repeatable",
    )

    options = parser.parse_args(arguments)
    if not options.output and not options.show:
        parser.error("give -o DATA to write a data folder, or --show to see an example")
    kinds = (
        options.text_field,
        options.messages_field,
        options.prompt_field or options.completion_field,
    )
    if sum(map(bool, kinds)) > 1:
        parser.error("name the fields of only one kind of record: a text, a chat or a prompt")
    return options
