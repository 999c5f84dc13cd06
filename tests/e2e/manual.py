"""Reads the Markdown pages, and follows a page's code blocks in order as a user would.

    printed = follow("docs/tutorial.md", tmp_path)

A block's language, and the words after it that a reader never sees, say what is done with it:

    sh              is run. The working directory and exported variables carry over to later blocks
    console         each command after "$ " is run, and must print what is shown. A line "..."
                    stands for any lines, and "..." within a line for any text. Digits after a
                    decimal point, which depend on the processor, may differ, and a log's
                    timestamps are left out
    ... status=75   the last command must end with this status, where otherwise all must succeed
    ... slow        is run only under ./dev test --full
    a first line such as "# train.py" or "// a.json", or file=NAME
                    is saved as that file
    from=PATH       is an excerpt of that source file, which the build compiles
    test=FILE       is used by that file of tests/e2e, as it needs more than a shell
    needs=WHAT      is not run, for one of the reasons in NEEDS
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from harness import BUILD, ROOT, environment

FULL = bool(os.environ.get("DSHOST_FULL_TESTS"))
NEEDS = {"gpu", "cluster", "account", "network", "root"}


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


@dataclass
class Block:
    place: str
    language: str
    tags: dict[str, str]
    text: str

    @property
    def file(self):
        named = re.match(r"(?:#|//) ([\w-]+\.\w+)\n", self.text)
        return self.tags.get("file") or (named and named[1])

    @property
    def is_command(self):
        excused = self.file or self.tags.keys() & {"from", "test", "needs"}
        return self.language in ("sh", "console") and not excused


def blocks_of(page):
    blocks = []
    for token in tokens_of(page):
        if token.type == "fence":
            language, *words = token.info.split() or [""]
            tags = dict(word.partition("=")[::2] for word in words)
            blocks.append(Block(f"{page}:{token.map[0] + 1}", language, tags, token.content))
    return blocks


def used_by(test, page):
    """The text of the blocks that the page leaves to that file of tests."""
    return [block.text for block in blocks_of(page) if block.tags.get("test") == Path(test).name]


def save_files(page, folder):
    """For a page that goes on from the files of another."""
    for block in blocks_of(page):
        if block.file:
            (folder / block.file).write_text(block.text)


def shows(shown, printed):
    def pattern(line):
        if line == "...":
            return r"(?:.*\n)*?"
        parts = (re.sub(r"\\\.\d+", r"\\.\\d+", re.escape(part)) for part in line.split("..."))
        return ".*".join(parts) + " *\n"

    as_on_a_terminal = re.sub(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", "", printed, flags=re.MULTILINE)
    return re.fullmatch("".join(map(pattern, shown.splitlines())), as_on_a_terminal) is not None


class Shell:
    """A user's terminal, with the build in place of an installation."""

    def __init__(self, folder, **variables):
        self.state = folder / ".shell-state"
        self.folder = folder
        # Several threads a rank are many times slower while other tests use the same cores.
        (folder / ".site.yaml").write_text("threads: 1")
        installed = {
            "DSHOST_SITE_DEFAULTS": str(folder / ".site.yaml"),
            "PATH": f"{BUILD / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "plugin_api/python"),
            "PKG_CONFIG_PATH": str(BUILD / "share/pkgconfig"),
            "DSHOST_PLUGIN_PATH": "",
        }
        self.variables = environment(**installed | variables)

    def run(self, script, status=0):
        """Returns stdout and stderr together."""
        keep_state = f"trap 'env -0 > \"{self.state}\"' EXIT\n"
        result = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", keep_state + script],
            cwd=self.folder,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3600,
            check=False,
        )
        assert result.returncode == status, f"{script}\nstatus {result.returncode}\n{result.stdout}"
        self.variables = dict(x.split("=", 1) for x in self.state.read_text().split("\0")[:-1])
        self.folder = Path(self.variables["PWD"])
        return result.stdout


def commands_of(block):
    """Each with what it is shown to print, if that is shown."""
    if block.language == "sh":
        return [(block.text, "...")]
    return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE)


def follow(page, folder, **variables):
    """Returns all that the commands print."""
    shell, transcript = Shell(folder, **variables), ""
    for block in blocks_of(page):
        if block.file:
            (shell.folder / block.file).write_text(block.text)
        if not block.is_command or ("slow" in block.tags and not FULL):
            continue
        commands = commands_of(block)
        assert commands, f"{block.place} has no command"
        statuses = [0] * (len(commands) - 1) + [int(block.tags.get("status", 0))]
        for (command, shown), status in zip(commands, statuses, strict=True):
            printed = shell.run(command, status)
            assert shows(shown, printed), f"{block.place}: {command}\nprints\n{printed}"
            transcript += printed
    return transcript
