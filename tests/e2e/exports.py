"""Runs dshost-export and dshost-convert as a user would."""

import json
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

from harness import BUILD, environment, fit

MODELS = Path(__file__).with_name("export_models.py")
DESCRIPTION = "archive/extra/dshost.json"
# Inductor's cache stays where it is by default, so later sessions find its precompiled headers.
ONE_THREAD = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
# Most of an export goes into optimizing the code that calls the kernels, whose speed no test needs.
QUICKLY = ONE_THREAD | {"AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL": "O0"}


def tool(name, *arguments, status=0):
    result = subprocess.run(
        [BUILD / "bin" / f"dshost-{name}", *map(str, arguments)],
        env=environment(**QUICKLY),
        capture_output=True,
        text=True,
        timeout=3600,
        check=False,
    )
    assert result.returncode == status, f"status {result.returncode}:\n{result.stderr}"
    return result.stderr


@dataclass
class Export:
    path: Path
    data: Path
    stderr: str

    def fit(self, directory, *arguments, model=None, **options):
        return fit(directory, "--model.data", self.data, *arguments, model or self.path, **options)

    @property
    def description(self):
        with zipfile.ZipFile(self.path) as archive:
            return json.loads(archive.read(DESCRIPTION))

    def altered(self, path, **keys):
        """A copy that describes itself otherwise."""
        with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                is_description = name == DESCRIPTION
                new.writestr(
                    name, json.dumps(self.description | keys) if is_description else old.read(name)
                )
        return path


def export(tmp_path_factory, factory, *arguments):
    folder = tmp_path_factory.mktemp(factory) / "modèles à moi"
    folder.mkdir()
    path, data = folder / f"{factory}.pt2", folder / "data"
    stderr = tool("export", f"{MODELS}:{factory}", "-o", path, "--data", data, *arguments)
    return Export(path, data, stderr)
