"""Writes the pages of docs/reference that come from the source. With --check, it only compares."""

import argparse
import sys
from pathlib import Path

import options_page
import sdk_page

PAGES = {"docs/reference/options.md": options_page.render, "docs/reference/sdk.md": sdk_page.render}
NOTICE = "<!-- `./dev docs` generates this page from the source. Do not edit it. -->\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parents[2])
    arguments = parser.parse_args()

    stale = []
    for name, render in PAGES.items():
        page = arguments.root / name
        text = NOTICE + render(arguments.root)
        if not arguments.check:
            page.write_text(text)
        elif not page.exists() or page.read_text() != text:
            stale.append(name)
    if stale:
        sys.exit(f"Out of date: {', '.join(stale)}. Run ./dev docs and commit the result.")


if __name__ == "__main__":
    main()
