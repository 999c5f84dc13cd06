"""The C++ SDK's reference: the public declarations of its headers, ordered by task."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from declarations import Declaration, opening_comment, read_header


@dataclass
class Listing:
    """A header's declarations: those that `only` names, or else all."""

    header: str
    only: tuple[str, ...] = ()


@dataclass
class Opening:
    """The comment that a header begins with, without its title paragraph."""

    header: str


PAGE: list[str | Listing | Opening] = [
    """# The C++ SDK

The SDK consists of headers, and its names are in the namespace `dshost`. This page lists what a
[model](../guides/write-a-model.md), a data source or a [callback](../guides/write-a-plugin.md)
needs. `[main]` marks a call for the main thread, `[any]` one for any thread, and `[collective]` one
that every rank must make.""",
    "## Every plugin",
    Listing("sdk/plugin.hpp"),
    Listing("sdk/host.hpp"),
    Listing("sdk/directory.hpp"),
    "## Models",
    """`build` declares the weights, and `step` computes the loss and the metrics of one
micro-batch. The [glossary](glossary.md) explains *unit* and *filler*.""",
    Listing("sdk/model.hpp"),
    Listing("model.h", ("dsh_model_traits",)),
    Listing("sdk/builder.hpp"),
    Listing("sdk/step.hpp"),
    "### Layers",
    "Those of `fused.hpp` are in `dshost::fused`. They run on any accelerator.",
    Listing("sdk/fused.hpp"),
    Listing("sdk/sync_batch_norm.hpp", ("SyncBatchNormImpl",)),
    "## Data",
    "`load` and `scan` may run on another thread while the model's `step` runs.",
    Listing("sdk/data.hpp"),
    Listing("sdk/data_files.hpp"),
    "## Events",
    "A plugin of any kind may listen for events, with `Plugin::on`.",
    Opening("callback.h"),
    Listing("callback.h", ("DSH_EVENT_RUN_START", "DSH_FLAG_SKIPPED", "dsh_event")),
    "### Promises",
    Listing("callback.h", ("DSH_PROMISE_NO_STEP_METRICS",)),
    "## State in checkpoints",
    Listing("sdk/state.hpp"),
    Listing("checkpoints.h", ("DSH_STATE_SHARED",)),
    Listing("sdk/tensor.hpp", ("put_tensor", "get_tensor")),
    "## Services",
    "### The run",
    Listing("run.h", ("dsh_run", "dsh_progress", "DSH_REQUEST_SAVE", "DSH_FROM_THIS_RANK")),
    "### Weights",
    Listing("sdk/weights.hpp"),
    Listing("weights.h", ("DSH_WEIGHT_BUFFER", "dsh_weight")),
    "### Collectives",
    Listing("sdk/group.hpp"),
    "### Media",
    Listing("sdk/media.hpp", ("Array", "Media", "MediaSink")),
    "## Calling a packed model",
    Listing("infer.hpp", ("Input", "Prediction", "Predictor")),
    "## Other headers",
    "These are in [`dshost/sdk`](../../plugin_api/include/dshost/sdk) too.",
]

# What joins the classes to the C ABI, and what only the SDK itself calls.
PLUMBING = {"as", "find_interface", "forward", "guard", "kPluginTable", "lent", "modules", "table"}
PLUMBING |= {"Array::Array", "Number::Number", "Number::read", "Work::Work", "operator="}
PLUMBING |= {
    "Input::array",
    "Prediction::Prediction",
    "State::host",
    "State::scope",
    "dsh_run::log_metric",
    "dsh_run::request",
}
PLUMBING_HEAD = re.compile(r"^uint32_t size$|[&*] table\)$|= (?:delete|default)$")
ABOUT_SIZE = "The caller sets `size` and zeroes the rest."


def without_plumbing(declarations: list[Declaration], scope: str = "") -> list[Declaration]:
    kept = []
    for declaration in declarations:
        names = {declaration.name, f"{scope}::{declaration.name}"}
        if names & PLUMBING or PLUMBING_HEAD.search(declaration.head):
            continue
        if declaration.members:
            declaration.members = without_plumbing(declaration.members, declaration.name)
            declaration.comment = declaration.comment.removeprefix(ABOUT_SIZE)
        kept.append(declaration)
    return kept


def listing(include: Path, part: Listing) -> str:
    found = without_plumbing(read_header(include / part.header))
    if missing := set(part.only) - {declaration.name for declaration in found}:
        raise LookupError(f"{part.header} declares no {', '.join(missing)}; update {__file__}")
    blocks = [f"#include <dshost/{part.header}>"]
    for declaration in found:
        if not part.only or declaration.name in part.only:
            blocks.append("\n".join(declaration.lines()))
    return "```cpp\n" + "\n\n".join(blocks) + "\n```"


def opening(include: Path, part: Opening) -> str:
    """Its indented paragraphs become code blocks."""
    paragraphs = "\n".join(opening_comment(include / part.header)).split("\n\n")[1:]
    return "\n\n".join(
        f"```text\n{textwrap.dedent(text)}\n```" if text.startswith(" ") else text
        for text in paragraphs
    )


def other_headers(include: Path) -> Iterator[str]:
    listed = {part.header for part in PAGE if isinstance(part, Listing)}
    for path in sorted(include.glob("sdk/*.hpp")):
        if f"sdk/{path.name}" not in listed:
            summary = re.split(r"[.:,](?: |$)", " ".join(opening_comment(path)))[0]
            yield f"- `{path.name}`: {summary}."


def render(root: Path) -> str:
    include = root / "plugin_api/include/dshost"
    blocks = []
    for part in PAGE:
        match part:
            case Listing():
                blocks.append(listing(include, part))
            case Opening():
                blocks.append(opening(include, part))
            case str():
                blocks.append(part)
    return "\n\n".join([*blocks, "\n".join(other_headers(include))]) + "\n"
