"""A folder to chroot into that holds only the libraries of RHEL 9 that the packages need.

All come from conda-forge. Its glibc 2.34 is AlmaLinux 9's own build. The others are conda-forge's
builds of the releases that RHEL 9 has, without Red Hat's patches.
"""

import re
import shutil
import subprocess

import pytest

RUNTIME = ["sysroot_linux-64=2.34", "libstdcxx-ng=11.4", "libgcc-ng=11.4", "libzlib=1.2.11"]
ENTER = """
    mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" &&
    exec chroot "$0" "$@"
"""


def from_conda(prefix, *packages):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", "-qy", "-p", prefix, *channel, *packages], check=True)
    return prefix


class Rhel9Root:
    def __init__(self, folder):
        runtime = from_conda(folder / "runtime", *RUNTIME, "openssl=3.0.0")
        # Apart, because this build of it needs OpenSSL 1.1.
        curl = from_conda(folder / "curl", "libcurl=7.76.1") / "lib/libcurl.so.4"
        curls_own = re.findall(
            rf"=> ({re.escape(str(curl.parent))}/\S+)",
            subprocess.check_output(["ldd", curl], text=True),
        )

        self.path = folder / "root"
        lib64 = self.path / "lib64"
        shutil.copytree(runtime / "x86_64-conda-linux-gnu/sysroot/lib64", lib64)
        names = ["libstdc++.so.6", "libgcc_s.so.1", "libcrypto.so.3", "libz.so.1"]
        for library in [curl, *curls_own, *(runtime / "lib" / name for name in names)]:
            shutil.copy(library, lib64)
        self.libraries = list(lib64.iterdir())
        for name in ["dev", "etc", "proc", "tmp"]:
            (self.path / name).mkdir()
        (self.path / "etc/hosts").write_text("127.0.0.1 localhost\n")

    def run(self, *line):
        """There is no shell. Returns stdout and stderr together."""
        result = subprocess.run(
            ["unshare", "--mount", "sh", "-c", ENTER, self.path, *line],
            env={"PATH": "/usr/sbin:/usr/bin"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout
