"""The pages of docs/reference that `./dev docs` generates."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness import PLUGINS, ROOT, dshost

OPTIONS = (ROOT / "docs/reference/options.md").read_text()


def generate(*arguments):
    command = [sys.executable, "-B", ROOT / "packaging/reference/generate.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def options_in(text):
    return set(re.findall(r"^(?:`| +|  -h \[ )(--[\w.-]+)", text, re.MULTILINE))


def section(heading):
    return OPTIONS.partition(f"{heading}\n")[2].partition("\n#")[0]


def test_the_generated_pages_are_up_to_date():
    checked = generate("--check")
    assert checked.returncode == 0, checked.stderr


def test_a_changed_header_makes_its_page_stale_and_only_its_public_members_show(tmp_path):
    for folder in ("core", "docs/reference", "host/config", "plugin_api/include", "plugins"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    header = tmp_path / "plugin_api/include/dshost/sdk/weights.hpp"
    added = "  // Rings.\n  int ring(int times) { return 7; }\n private:\n  void hidden();\n"
    header.write_text(header.read_text().replace(" private:\n", added))

    checked = generate("--check", "--root", tmp_path)
    assert checked.returncode == 1
    assert "docs/reference/sdk.md. Run ./dev docs" in checked.stderr

    generate("--root", tmp_path)
    page = (tmp_path / "docs/reference/sdk.md").read_text()
    assert "  // Rings.\n  int ring(int times);\n};" in page


def test_the_tables_have_the_options_that_the_built_program_prints():
    printed = options_in(re.sub(r"(?m)^ {3,}.*", "", dshost("help").stdout))
    assert options_in(section("## Flags") + section("## The run")) == printed
    for plugin in json.loads(dshost("plugins", "--json").stdout):
        if Path(plugin["path"]).parent == PLUGINS:
            listed = section(f"### `{plugin['name']}`")
            assert listed, plugin["name"]
            names = {option.partition(".")[2] for option in options_in(listed)}
            assert names == {option["name"] for option in plugin.get("options", [])}
