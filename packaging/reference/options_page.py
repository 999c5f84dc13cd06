"""The option tables. They are read from the source, so they do not depend on what was built."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cpp import find_all, parse, text_of

Manifest = dict[str, Any]

INTRODUCTION = """# Options

`dshost help` and `dshost help PLUGIN` print these options too. A [config file](settings.md) can
hold any of them but the [flags](#flags), of which it takes only those about plugins. A dagger (†)
marks an option that changes the result: a resume refuses another value without `--allow-changes`.\
"""

HEADINGS = {
    "model": "Models",
    "data": "Data",
    "optimizer": "Optimizers",
    "schedule": "Learning-rate schedules",
    "strategy": "Strategies",
    "accelerator": "Accelerators",
    "callback": "Callbacks",
}
PREFIXES = {"core": "", "model": "model.", "optimizer": "optim.", "schedule": "sched."}
LEAVE_RESULT_ALONE = {"callback", "strategy", "accelerator"}
PLACEHOLDERS = {
    "int": "N",
    "float": "X",
    "string": "TEXT",
    "path": "PATH",
    "duration": "TIME",
    "address": "ADDRESS",
    "bool": "",
}
MANIFEST = re.compile(r"^(?:DSHOST_PLUGIN|DSH_MANIFEST)\([^{]*", re.MULTILINE)


def read_manifests(sources: Iterable[Path]) -> Iterator[Manifest]:
    for source in sources:
        text = source.read_text()
        if macro := MANIFEST.search(text):
            yield json.JSONDecoder().raw_decode(text, macro.end())[0]


def read_flags(source: Path) -> Iterator[tuple[str, str]]:
    """The usage and help of each ("name", [value,] "help") that `run_flags` adds, in order."""
    (function,) = (
        node
        for node in find_all(parse(source), "function_definition")
        if text_of(node.child_by_field_name("declarator")) == "run_flags()"
    )
    for call in find_all(function, "argument_list"):
        texts = [
            "".join(json.loads(text_of(part)) for part in find_all(argument, "string_literal"))
            for argument in call.named_children
        ]
        if len(texts) > 1 and texts[0]:
            name, *placeholder, meaning = texts
            yield " ".join([f"--{name.partition(',')[0]}", *placeholder]), meaning


def escape(text: str) -> str:
    """Help is plain text, but for what it puts between backticks."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"[*<\\]", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [header, *rows]]
    lines.insert(1, "|".join(["---"] * len(header)))
    return "\n".join(lines)


def show(value: object) -> str:
    return value if isinstance(value, str) and value else json.dumps(value)


def option_row(manifest: Manifest, option: Manifest) -> list[str]:
    prefix = PREFIXES.get(manifest["kind"], manifest["name"] + ".")
    value = "|".join(option["choices"]) if "choices" in option else PLACEHOLDERS[option["type"]]
    usage = f"--{prefix}{option['name']} {value}".strip()
    alters_result = option.get("alters-result", manifest["kind"] not in LEAVE_RESULT_ALONE)
    default = f"`{show(option['default'])}`" if "default" in option else ""
    return [
        f"`{usage}`" + ("†" if alters_result else ""),
        "required" if option.get("required") else default,
        escape(option["help"]),
    ]


def option_table(manifest: Manifest) -> str:
    rows = (option_row(manifest, option) for option in manifest["options"])
    return table(["Option", "Default", "Meaning"], rows)


def as_flags(settings: Manifest) -> str:
    return ", ".join(f"`--{name}={show(value)}`" for name, value in settings.items())


def describe_plugin(manifest: Manifest) -> Iterator[str]:
    yield f"### `{manifest['name']}`"
    yield escape(manifest["help"]) + "."
    if manifest.get("options"):
        yield option_table(manifest)
    if aliases := manifest.get("aliases"):
        yield "Its other names are " + ", ".join(f"`{alias}`" for alias in aliases) + "."
    if defaults := manifest.get("defaults"):
        yield f"It sets the defaults {as_flags(defaults)}."
    for entry in manifest.get("defaults-when", []):
        when = (
            f"With `--model.{entry['option']}`" if "option" in entry else f"On `{entry['device']}`"
        )
        yield f"{when}, it sets {as_flags(entry['defaults'])}."


def render(root: Path) -> str:
    flags = read_flags(root / "host/config/command_line.cpp")
    (core,) = read_manifests([root / "core/options.cpp"])
    blocks = [
        INTRODUCTION,
        "## Flags",
        table(["Flag", "Meaning"], ([f"`{usage}`", escape(text)] for usage, text in flags)),
        "## The run",
        option_table(core),
    ]
    plugins = sorted(read_manifests(root.glob("plugins/**/*.cpp")), key=lambda one: one["name"])
    for kind, heading in HEADINGS.items():
        blocks.append(f"## {heading}")
        for manifest in plugins:
            if manifest["kind"] == kind:
                blocks += describe_plugin(manifest)
    return "\n\n".join(blocks) + "\n"
