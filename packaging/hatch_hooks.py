"""Makes the wheel that holds the runtime, for the pyproject.toml at the top of the repository.

It packs the finished build in the folder DSHOST_WHEEL_FROM. Without that variable, as under
`pip install`, it compiles one first.
"""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.core import load_toml
from hatchling.metadata.plugin.interface import MetadataHookInterface

HERE = Path(__file__).resolve().parent
FINISHED_BUILD = os.environ.get("DSHOST_WHEEL_FROM")
# The first line is torch, and the others compile the cuda plugin for it.
DEFAULT_TORCH, *CUDA_TOOLS = (
    line
    for line in (HERE / "python-build.txt").read_text().splitlines()
    if line and not line.startswith("#")
)
DEFAULT_CUDA = "13.0"
# Python's own modules link these, and a process has one library of a name. An older copy that came
# first would break `import ssl`.
SHARED_WITH_PYTHON = ("libcrypto.so.3", "libssl.so.3", "libz.so.1")


def find_torch() -> Path | None:
    """The torch folder to build for. There is none until pip has fetched DEFAULT_TORCH."""
    if FINISHED_BUILD:
        return Path(FINISHED_BUILD, "etc/dshost/libtorch").resolve()
    ask = "import importlib.util; print(importlib.util.find_spec('torch').origin)"
    # pip isolates a build through environment variables, so -E sees the user's own packages.
    for options in (["-E"], []):
        line = [sys.executable, *options, "-c", ask]
        answer = subprocess.run(line, capture_output=True, text=True, check=False)
        if answer.returncode == 0:
            return Path(answer.stdout.splitlines()[-1]).parent
    return None


def about(torch: Path) -> dict[str, Any]:
    return runpy.run_path(str(torch / "version.py"))


class Metadata(MetadataHookInterface):
    """That of the Python tools, with the runtime's commands and its release of torch."""

    def update(self, metadata: dict[str, Any]) -> None:
        tools = load_toml(str(HERE.parent / "plugin_api/python/pyproject.toml"))["project"]
        for field in ("version", "requires-python", "optional-dependencies"):
            metadata[field] = tools[field]
        metadata["scripts"] = tools["scripts"] | {
            "dshost": "dshost.command:dshost",
            "dshost-mlflow": "dshost.command:mlflow",
        }
        torch = find_torch()
        release = torch and about(torch)["__version__"].partition("+")[0]
        metadata["dependencies"] = [f"torch=={release}" if release else DEFAULT_TORCH]


class Runtime(BuildHookInterface):  # type: ignore[type-arg]  # they differ between releases
    """Installs dshost into a temporary prefix, which becomes `dshost/_runtime`."""

    def dependencies(self) -> list[str]:
        if FINISHED_BUILD:
            return []
        tools = ["cmake>=3.25", "ninja"]
        torch = find_torch()
        if torch is None:
            return [*tools, DEFAULT_TORCH, *CUDA_TOOLS]
        has_nvcc = any(torch.parent.glob("nvidia/*/bin/nvcc"))
        return (
            tools + CUDA_TOOLS if about(torch)["cuda"] == DEFAULT_CUDA and not has_nvcc else tools
        )

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("dshost cannot be installed with --editable. In a checkout, use ./dev build.")
        self.staging = tempfile.TemporaryDirectory()
        prefix = Path(self.staging.name)
        components = ["runtime", "dev", "cuda"]
        if FINISHED_BUILD:
            build = Path(FINISHED_BUILD)
            components.append("carried")
        else:
            build = HERE.parent / "build-wheel"
            compile_runtime(build, prefix)
        for component in components:
            line = ["cmake", "--install", str(build), "--strip", "--component", component]
            subprocess.run(
                [*line, "--prefix", prefix], env=os.environ | {"DESTDIR": ""}, check=True
            )
        for name in SHARED_WITH_PYTHON:
            (prefix / "lib/dshost/carried" / name).unlink(missing_ok=True)
        # The wheel itself is that package.
        shutil.rmtree(prefix / "lib/dshost/python/dshost")

        build_data["force_include"][str(prefix)] = "dshost/_runtime"
        build_data["shared_scripts"][str(prefix / "bin/dshost-srun")] = "dshost-srun"
        # CMake looks beside each folder on PATH, so an active environment needs no dshost_ROOT.
        cmake = {
            HERE / "dshostConfig-pip.cmake": "dshostConfig.cmake",
            prefix / "lib/cmake/dshost/dshostConfigVersion.cmake": "dshostConfigVersion.cmake",
        }
        for source, name in cmake.items():
            build_data["shared_data"][str(source)] = f"share/cmake/dshost/{name}"
        build_data["pure_python"] = False
        # Any Python, since dshost compiles its bridge again for another one. Not manylinux, since
        # libcurl and OpenSSL are the system's.
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()


def compile_runtime(build: Path, prefix: Path) -> None:
    torch = find_torch()
    if torch is None:
        sys.exit(f"dshost is compiled against torch. Run `pip install {DEFAULT_TORCH}` first.")
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        # Debian's Python comes without them, so they are among what build-for-pip fetches.
        headers = build / "debian/usr/include" / headers.name
    options = [
        f"-DLibTorch_ROOT={torch}",
        f"-DPython3_EXECUTABLE={sys.executable}",
        f"-DPython3_INCLUDE_DIR={headers}",
    ]
    environment = dict(os.environ)
    # CMake looks beside torch, but pip puts the tools that it fetched into a folder of their own.
    for folder in map(Path, sys.path):
        if folder != torch.parent and (folder / "nvidia/cu13/bin/nvcc").exists():
            options += [
                f"-DCUDAToolkit_ROOT={folder}/nvidia/cu13",
                f"-DDSHOST_CUDNN_FRONTEND_INCLUDE_DIR={folder}/include",
            ]
            # The headers of cuBLAS and the other libraries stay beside torch.
            environment["CXXFLAGS"] = " ".join(
                [os.environ.get("CXXFLAGS", ""), f'-idirafter "{torch.parent}/nvidia/cu13/include"']
            )
    line = [HERE / "build-for-pip", build, prefix]
    if subprocess.run([*line, *options], env=environment, check=False).returncode != 0:
        sys.exit(
            "dshost could not be compiled; the reason is above. It needs GCC 12 or newer, and the "
            "libraries in packaging/debian-libraries.txt. Options for CMake go into the variable "
            "CMAKE_ARGS, as in CMAKE_ARGS=-DDSHOST_CUDA=OFF. See docs/guides/install.md."
        )
