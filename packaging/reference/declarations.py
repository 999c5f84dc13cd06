"""The public declarations of a header, with their comments and without their bodies."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cpp import parse, text_of
from tree_sitter import Node

WIDTH = 100
SCOPES = {"class_specifier", "struct_specifier", "enum_specifier"}
MEMBERS = {"function_definition", "declaration", "field_declaration", "alias_declaration"}
BODIES = {
    "compound_statement",
    "field_initializer_list",
    "field_declaration_list",
    "enumerator_list",
}
NOISE = re.compile(r"\[\[nodiscard\]\] ?|\b(?:inline|explicit) |/\*|\*/|\s+requires .*")


@dataclass
class Declaration:
    name: str
    head: str
    comment: str = ""
    remark: str = ""  # the comment at the end of its line
    members: list["Declaration"] | None = None
    end: str = ";"

    def lines(self, indent: str = "") -> Iterator[str]:
        for line in textwrap.wrap(self.comment, WIDTH - len(indent) - 3, break_on_hyphens=False):
            yield f"{indent}// {line}"
        if self.members is None:
            *first, last = wrap_at_commas(self.head + self.end, indent)
            yield from first
            yield f"{last}  // {self.remark}" if self.remark else last
            return
        if not self.members:
            yield f"{indent}{self.head};"
            return
        yield f"{indent}{self.head} {{"
        for member in self.members:
            yield from member.lines(indent + "  ")
        yield indent + "};"


def wrap_at_commas(signature: str, indent: str) -> list[str]:
    first, *rest = re.split(r"(?<=,) ", signature)
    lines = [indent + first]
    for part in rest:
        if len(lines[-1]) + len(part) < WIDTH:
            lines[-1] += " " + part
        else:
            lines.append(f"{indent}    {part}")
    return lines


def comment_lines(node: Node) -> list[str]:
    text = text_of(node).removesuffix("*/").rstrip()
    return [re.sub(r"^\s*(//|/\*|\*) ?", "", line) for line in text.splitlines()]


def name_of(node: Node) -> str:
    while inner := node.child_by_field_name("name") or node.child_by_field_name("declarator"):
        node = inner
    if node.type.endswith("_declarator"):  # a reference or parentheses, which name no field
        return name_of(node.named_children[-1])
    return text_of(node)


def head_of(node: Node) -> str:
    """What comes before the body, on one line."""
    end = next((part for part in node.children if part.type in BODIES), None)
    source = (node.text or b"")[: end.start_byte - node.start_byte if end else None]
    return NOISE.sub("", " ".join(source.decode().split())).rstrip("; ")


def declare(node: Node) -> Declaration | None:
    if node.type == "template_declaration":
        inner = declare(node.named_children[-1])
        if inner:
            inner.head = f"template {text_of(node.child_by_field_name('parameters'))} {inner.head}"
        return inner
    if node.type == "enumerator":
        return Declaration(name_of(node), name_of(node), end=",")
    if node.type == "preproc_function_def":
        return Declaration(
            name_of(node),
            f"#define {name_of(node)}{text_of(node.child_by_field_name('parameters'))}",
            end="",
        )
    scope = node if node.type in SCOPES else node.child_by_field_name("type")
    if scope and scope.type in SCOPES and (body := scope.child_by_field_name("body")):
        members = list(declarations(public(body, is_open=scope.type != "class_specifier")))
        # An enum without a name goes by its first constant.
        name = text_of(scope.child_by_field_name("name")) or members[0].name
        return Declaration(name, head_of(scope), members=members)
    return Declaration(name_of(node), head_of(node)) if node.type in MEMBERS else None


def public(body: Node, is_open: bool) -> Iterator[Node]:
    """Protected members count too, since a plugin derives from the SDK's classes."""
    for node in body.named_children:
        if node.type == "access_specifier":
            is_open = text_of(node) != "private"
        elif is_open:
            yield node


def declarations(nodes: Iterable[Node]) -> Iterator[Declaration]:
    above: list[str] = []
    last: Declaration | None = None
    row = -1
    for node in nodes:
        if node.start_point.row > row + 1:
            above = []
        if node.type == "comment" and node.start_point.row == row and last:
            last.remark = " ".join(comment_lines(node))
        elif node.type == "comment":
            above += comment_lines(node)
        else:
            if last := declare(node):
                last.comment = " ".join(filter(None, above))
                yield last
            above = []
        # A directive ends after its newline.
        row = node.end_point.row - (node.end_point.column == 0)


def outermost(node: Node) -> Iterator[Node]:
    """The nodes within include guards and the header's own namespace, but not in one inside it."""
    for child in node.named_children:
        if child.type == "preproc_ifdef":
            yield from outermost(child)
        elif child.type == "namespace_definition" and (body := child.child_by_field_name("body")):
            yield from body.named_children
        else:
            yield child


def read_header(path: Path) -> list[Declaration]:
    return list(declarations(outermost(parse(path))))


def opening_comment(path: Path) -> list[str]:
    lines: list[str] = []
    for node in parse(path).children:
        if node.type != "comment":
            break
        lines += comment_lines(node)
    return lines
