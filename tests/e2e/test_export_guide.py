"""Runs the code and the commands of docs/lightning.md, in order and as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from exports import QUICKLY
from harness import BUILD, ROOT, Run, dshost, environment

GUIDE = (ROOT / "docs" / "lightning.md").read_text()


def test_one_model_goes_there_and_back(tmp_path):
    path = os.pathsep.join(
        [str(BUILD / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    printed = ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL):
        if language == "python":
            (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
            continue
        result = subprocess.run(
            ["sh", "-e", "-c", block],
            cwd=tmp_path,
            env=environment(PATH=path, **QUICKLY),
            capture_output=True,
            text=True,
            timeout=3600,
            check=False,
        )
        assert result.returncode == 0, f"{block}\n{result.stderr}"
        printed = result.stdout

    run = Run(tmp_path / "run")
    assert run.summary["status"] == "finished"
    assert run.config["init-from"].endswith("start.safetensors")
    assert run.series("val/acc")[-1] > 0.9
    assert float(printed.split()[-1]) == pytest.approx(run.series("val/loss")[-1], abs=1e-4)


def test_every_option_and_plugin_in_the_tables_exists():
    plugins = json.loads(dshost("plugins", "--json").stdout)
    # With a CPU-only LibTorch this one is not built.
    cuda = (ROOT / "plugins/accelerator/cuda/cuda.cpp").read_text()
    plugins.append(json.loads(re.search(r"DSHOST_PLUGIN\(\w+, (.*)\);", cuda, re.DOTALL)[1]))
    scopes = {"optimizer": "optim", "schedule": "sched", "model": "model"}
    known = set(re.findall(r"--([\w.-]+)", dshost("help").stdout)) | {"ignore", "set", "data"}
    for plugin in plugins:
        scope = scopes.get(plugin["kind"], plugin["name"])
        known |= {f"{scope}.{option['name']}" for option in plugin.get("options", [])}
    names = {name for plugin in plugins for name in (plugin["name"], *plugin.get("aliases", []))}

    tables = "\n".join(line for line in GUIDE.splitlines() if line.startswith("| "))
    assert set(re.findall(r"--([a-z][\w.-]*\w)", tables)) - known == set()
    assert set(re.findall(r"--plugin ([\w-]+)", tables)) - names == set()
