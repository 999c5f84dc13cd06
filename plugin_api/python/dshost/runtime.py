"""Finds dshost's compiled parts."""

import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from dshost.errors import UsageError

_BRIDGE = "_dshost_bridge"


def prefix() -> Path:
    """Where dshost is installed: within this package, if that came from the wheel."""
    carried = Path(__file__).parent / "_runtime"
    if carried.is_dir():
        return carried
    program = shutil.which("dshost")
    if program is None:
        raise UsageError(
            "this package came without dshost's runtime, and there is no `dshost` on PATH; "
            "install dshost's wheel or one of its system packages"
        )
    return Path(program).resolve().parents[1]


@functools.cache
def plugin_table(installation: str) -> int:
    """The address of the model plugin for this version of Python. python.so asks for it."""
    import torch

    folder = Path(installation) / "lib" / "dshost" / "python"
    file = folder / (_BRIDGE + sysconfig.get_config_var("EXT_SUFFIX"))
    if not file.exists():
        file = _compiled_bridge(folder / "bridge", file.name, Path(torch.__file__).parent)
    spec = importlib.util.spec_from_file_location(_BRIDGE, file)
    assert spec and spec.loader
    bridge = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bridge)
    return int(bridge.plugin_table)


def _compiled_bridge(sources: Path, name: str, torch: Path) -> Path:
    """Lets one installation for a whole site serve each user's version of Python."""
    parts = sorted([*sources.glob("*.?pp"), *(sources / "include" / "dshost").rglob("*.h*")])
    contents = b"".join(part.read_bytes() for part in [*parts, torch / "version.py"])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dshost" / "bridges"
    file = cache / hashlib.sha256(contents).hexdigest()[:16] / name
    if file.exists():
        return file

    version = "Python {}.{}".format(*sys.version_info)
    print(f"dshost: compiling its bridge to {version}, which takes a minute once", file=sys.stderr)
    file.parent.mkdir(parents=True, exist_ok=True)
    includes = [sources / "include", torch / "include", torch / "include/torch/csrc/api/include"]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-shared", "-fPIC"]
    command += [
        "-fvisibility=hidden",
        *(f"-I{f}" for f in [*includes, sysconfig.get_path("include")]),
    ]
    command += [*map(str, sources.glob("*.cpp")), f"-L{torch / 'lib'}"]
    command += ["-ltorch_python", "-ltorch_cpu", "-lc10"]
    # Several ranks may get here at once.
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        try:
            subprocess.run([*command, "-o", f"{scratch}/{name}"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UsageError(
                f"this dshost was not built for {version}, and its bridge could not be compiled. "
                "That needs a C++20 compiler and Python's headers"
            ) from error
        Path(scratch, name).replace(file)
    return file
