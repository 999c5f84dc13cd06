"""Makes the README's picture, by stopping a real run with Ctrl-C in a terminal and resuming it.

./dev python packaging/picture.py build/bin docs/resume.svg
"""

import os
import pty
import re
import subprocess
import sys
import tempfile
import termios
from html import escape
from pathlib import Path

COLUMNS = 104
TRAIN = "dshost fashion_mnist --max-epochs 3 --run-dir "
CELL_WIDTH, LINE_HEIGHT, MARGIN = 8.4, 19, 16


def in_a_terminal(command: str, interrupt_at: str | None = None) -> list[str]:
    """The lines that stay on the screen, once the progress bar has been drawn over."""
    child, terminal = pty.fork()
    if child == 0:
        termios.tcsetwinsize(1, (24, COLUMNS))
        os.execvp("dshost", command.split())
    written = b""
    try:
        while chunk := os.read(terminal, 4096):
            written += chunk
            if interrupt_at and re.search(interrupt_at.encode(), written):
                os.write(terminal, b"\x03")
                interrupt_at = None
    except OSError:  # how Linux says that the other end has closed
        os.waitpid(child, 0)
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", written.decode())
    # The temporary folder's name would only be noise.
    text = text.replace(f"{Path.cwd()}/", "")
    screen = []
    for line in text.split("\r\n")[:-1]:
        *drawn_over, last = line.split("\r")
        screen += [bar for bar in drawn_over if "^C" in bar] + [last]
    return [f"$ {command}", *screen]


def svg(lines: list[str]) -> str:
    width, height = COLUMNS * CELL_WIDTH + 2 * MARGIN, len(lines) * LINE_HEIGHT + 2 * MARGIN
    rows = [
        f'<text x="{MARGIN}" y="{MARGIN + 14 + row * LINE_HEIGHT}" xml:space="preserve" '
        f'fill="{"#7ee787" if line.startswith("$ ") else "#d0d7de"}">{escape(line)}</text>\n'
        for row, line in enumerate(lines)
        if line
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height}" '
        'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="14">\n'
        f'<rect width="100%" height="100%" rx="8" fill="#161b22"/>\n{"".join(rows)}</svg>\n'
    )


def main() -> None:
    programs, picture = (Path(argument).resolve() for argument in sys.argv[1:])
    os.environ |= {"PATH": f"{programs}:{os.environ['PATH']}", "TERM": "xterm", "LC_ALL": "C.UTF-8"}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run((TRAIN + "runs/never-stopped").split(), check=True)
        stopped = in_a_terminal(TRAIN + "runs/demo", interrupt_at=r"step 1\d\d\d/")
        resumed = in_a_terminal(TRAIN + "runs/demo")
        compared = in_a_terminal("dshost ckpt diff runs/demo runs/never-stopped")
    picture.write_text(svg([*stopped, "", *resumed, "", *compared]))


if __name__ == "__main__":
    main()
