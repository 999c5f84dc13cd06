"""Runs the code and the commands of the two guides for Lightning, in order and as written."""

import json
import re

import pytest

from exports import QUICKLY
from harness import ROOT, Run, dshost
from manual import follow, save_files


def test_a_module_trains_from_a_script_and_from_the_command_line(tmp_path):
    follow("docs/guides/lightning.md", tmp_path, **QUICKLY)
    for name in ("first", "second"):
        run = Run(tmp_path / "runs" / name)
        assert run.summary["status"] == "finished"
        assert run.series("val/acc")[-1] > 0.9
    assert "step-00000050" in (tmp_path / "runs/first/logs/rank-0.log").read_text()


def test_one_model_goes_there_and_back(tmp_path):
    save_files("docs/guides/lightning.md", tmp_path)
    printed = follow("docs/guides/export.md", tmp_path, **QUICKLY)
    run = Run(tmp_path / "run")
    assert run.summary["status"] == "finished"
    assert run.series("val/acc")[-1] > 0.9
    [reloaded] = re.findall(r"^0\.\d+$", printed, re.MULTILINE)
    assert float(reloaded) == pytest.approx(run.series("val/loss")[-1], abs=1e-4)


def test_every_option_and_plugin_in_the_tables_exists():
    plugins = json.loads(dshost("plugins", "--json").stdout)
    # With a CPU-only LibTorch this one is not built.
    cuda = (ROOT / "plugins/accelerator/cuda/cuda.cpp").read_text()
    plugins.append(json.loads(re.search(r"DSHOST_PLUGIN\(\w+, (.*)\);", cuda, re.DOTALL)[1]))
    scopes = {"optimizer": "optim", "schedule": "sched", "model": "model"}
    known = set(re.findall(r"--([\w.-]+)", dshost("help").stdout))
    for plugin in plugins:
        scope = scopes.get(plugin["kind"], plugin["name"])
        known |= {f"{scope}.{option['name']}" for option in plugin.get("options", [])}
    names = {name for plugin in plugins for name in (plugin["name"], *plugin.get("aliases", []))}

    lines = (ROOT / "docs/guides/export.md").read_text().splitlines()
    tables = "\n".join(line for line in lines if line.startswith("| "))
    assert set(re.findall(r"--([a-z][\w.-]*\w)", tables)) - known == set()
    assert set(re.findall(r"--plugin ([\w-]+)", tables)) - names == set()
