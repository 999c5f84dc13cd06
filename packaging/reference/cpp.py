"""Reads C and C++ files as syntax trees, without compiling them or following their includes."""

from collections.abc import Iterator
from pathlib import Path

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser


def parse(path: Path) -> Node:
    return Parser(Language(tree_sitter_cpp.language())).parse(path.read_bytes()).root_node


def text_of(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def find_all(node: Node, kind: str) -> Iterator[Node]:
    """The nodes of that kind, in the order in which they begin."""
    if node.type == kind:
        yield node
    for child in node.children:
        yield from find_all(child, kind)
