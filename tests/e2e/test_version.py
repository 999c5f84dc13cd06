"""`dshost --version` names CUDA only where the cuda plugin is installed."""

import re
import shutil
import subprocess

from harness import BUILD, DSHOST, PLUGINS, dshost, environment


def test_cuda_is_named_if_its_plugin_is_there():
    cuda = r", CUDA \d+\.\d+\)$" if (PLUGINS / "cuda.so").exists() else r", no CUDA\)$"
    assert re.search(cuda, dshost("--version").stdout)


def test_an_install_without_the_cuda_plugin_says_so(tmp_path):
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    program = shutil.copy(DSHOST, tmp_path / "bin")
    (tmp_path / "lib" / "libdshost-core.so").symlink_to(BUILD / "lib" / "libdshost-core.so")
    printed = subprocess.check_output([program, "--version"], env=environment(), text=True)
    assert printed.endswith(", no CUDA)\n")
