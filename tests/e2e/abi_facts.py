"""Everything that a folder of C headers fixes for the plugins built from it, as facts by name.

The headers are parsed, so nothing is listed by hand, and a declaration of an unknown sort is an
error. Offsets, sizes and values come from the compiler.
"""

import copy
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from pycparser import c_ast, c_generator, c_parser

FIXED_WIDTH = [f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def cc(*arguments, source):
    command = ["cc", "-std=c11", *arguments, "-xc", "-"]
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def nodes(node):
    yield node
    for child in node:
        yield from nodes(child)


def type_text(declaration):
    """Without the names of the declaration and its parameters, which bind nobody."""
    nameless = copy.deepcopy(declaration.type)
    for node in nodes(nameless):
        if isinstance(node, c_ast.TypeDecl):
            node.declname = None
        elif isinstance(node, c_ast.Struct):
            node.decls = None
    return c_generator.CGenerator().visit(c_ast.Typename(None, [], None, nameless))


class Headers:
    def __init__(self, folder):
        self.facts = {}
        self.structs = {}  # the names of their fields
        self._queries = {}  # C expressions, by the fact that they give

        source = "".join(f"#include <dshost/{h.name}>\n" for h in sorted(folder.glob("dshost/*.h")))
        with TemporaryDirectory() as scratch:
            self._parse(source, folder, Path(scratch))
            self._measure(source, folder, Path(scratch))

    def _parse(self, source, folder, scratch):
        (scratch / "stddef.h").touch()
        (scratch / "stdint.h").touch()
        flags = ["-E", "-P", "-nostdinc", "-I", folder, "-I", scratch, "-D__attribute__(x)="]
        prelude = "".join(f"typedef int {name};" for name in FIXED_WIDTH)
        unit = c_parser.CParser().parse(prelude + cc(*flags, source=source))
        for declaration in unit.ext[len(FIXED_WIDTH) :]:
            self._add(declaration)

        known = set(cc(*flags, "-dM", source="").splitlines())
        for line in set(cc(*flags, "-dM", source=source).splitlines()) - known:
            name, text = re.fullmatch(r"#define (\w+)(.*)", line).groups()
            if name == "DSH_ABI_MINOR" or re.fullmatch(r"DSH_\w+_SIZE", name):
                self._queries[f"growing {name}"] = name
            else:
                self.facts[f"macro {name}"] = text.strip()

    def _add(self, declaration):
        if isinstance(declaration, c_ast.FuncDef):
            text = c_generator.CGenerator().visit(declaration)
            self.facts[f"function {declaration.decl.name}"] = " ".join(text.split())
            return
        if isinstance(declaration, c_ast.Pragma) and "visibility" in declaration.string:
            return  # test_library.py looks at what the library exports
        if isinstance(getattr(declaration, "type", None), c_ast.FuncDecl) and not isinstance(
            declaration, c_ast.Typedef
        ):
            self.facts[f"prototype {declaration.name}"] = type_text(declaration)
            return
        if isinstance(declaration, c_ast.Typedef):
            self.facts[f"typedef {declaration.name}"] = type_text(declaration)
        elif not isinstance(getattr(declaration, "type", None), c_ast.Struct | c_ast.Enum):
            raise NotImplementedError(f"no rule for {declaration}")

        for node in nodes(declaration):
            if isinstance(node, c_ast.Enumerator):
                self._queries[f"constant {node.name}"] = node.name
            elif isinstance(node, c_ast.Union):
                raise NotImplementedError(f"no rule for {node}")
            elif isinstance(node, c_ast.Struct) and node.decls is not None:
                self._add_struct(node)

    def _add_struct(self, struct):
        self.structs[struct.name] = [field.name for field in struct.decls]
        tag = f"struct {struct.name}"
        for place, field in enumerate(struct.decls):
            name = f"{struct.name}.{field.name}"
            # A field slipped into padding moves nothing, but old plugins leave garbage there.
            self.facts[f"place of {name}"] = place
            self.facts[f"type of {name}"] = type_text(field)
            self._queries[f"offset of {name}"] = f"offsetof({tag}, {field.name})"
            self._queries[f"size of {name}"] = f"sizeof((({tag}*)0)->{field.name})"
        if struct.decls[0].name != "size":
            self.facts[f"fields of {struct.name}"] = len(struct.decls)
            self._queries[f"size of {struct.name}"] = f"sizeof({tag})"

    def _measure(self, source, folder, scratch):
        body = "".join(f'printf("%lld\\n", (long long)({q}));' for q in self._queries.values())
        program = f"{source}#include <stdio.h>\nint main(void) {{ {body} }}"
        cc("-I", folder, "-o", scratch / "measure", source=program)
        values = subprocess.check_output([scratch / "measure"], text=True).split()
        self.facts |= dict(zip(self._queries, map(int, values), strict=True))

    def breaks(self, frozen):
        """The facts of `frozen` that no longer hold."""

        def holds(name, was):
            if name.startswith("growing "):
                return self.facts.get(name, -1) >= was
            return self.facts.get(name) == was

        return {
            name: f"was {was}, is {self.facts.get(name, 'gone')}"
            for name, was in frozen.facts.items()
            if not holds(name, was)
        }

    def missized(self):
        """The structs that begin with a size, but whose macro does not reach their last field."""
        return [
            struct
            for struct, fields in self.structs.items()
            if fields[0] == "size"
            and self.facts.get(f"growing {struct.upper()}_SIZE")
            != sum(self.facts[f"{what} of {struct}.{fields[-1]}"] for what in ("offset", "size"))
        ]
