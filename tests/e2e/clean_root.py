"""A minimal Debian 12 in a folder, to install packages in. It takes root and Debian's mirror."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

CACHES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
CACHE = Path(os.environ.get("DSHOST_CACHE", CACHES / "dshost"))
# The mounts end with the command, so no clean-up can reach through one.
ENTER = """
    mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" &&
    mount --bind -o ro "$1" "$0/mnt" && mount --bind "$2" "$0/var/cache/apt/archives" &&
    shift 2 && exec chroot "$0" "$@"
"""


def base_system():
    archive = CACHE / "bookworm-minbase.tar.zst"
    if not archive.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            root, made = Path(folder) / "root", Path(folder) / "made"
            bootstrap = ["debootstrap", "--variant=minbase", "bookworm", root]
            subprocess.run(["unshare", "--mount", *bootstrap], check=True)
            pack = ["tar", "--zstd", "--exclude=*.deb", "-cf", made, "-C", root, "."]
            subprocess.run(pack, check=True)
            made.rename(archive)
    return archive


class CleanRoot:
    """Has an ordinary user, and sees `packages` at /mnt."""

    def __init__(self, path, packages):
        self.path = path
        self.packages = packages
        path.mkdir()
        subprocess.run(["tar", "-xf", base_system(), "-C", path], check=True)
        for name in ["hosts", "resolv.conf"]:
            shutil.copy(Path("/etc") / name, path / "etc")
        self.as_root("useradd --create-home --shell /bin/bash user")

    def as_root(self, script, status=0):
        downloads = CACHE / "bookworm-downloads"
        downloads.mkdir(exist_ok=True)
        result = subprocess.run(
            [
                *("unshare", "--mount", "sh", "-c", ENTER, self.path, self.packages, downloads),
                *("bash", "-ec", script),
            ],
            env={"PATH": "/usr/sbin:/usr/bin", "DEBIAN_FRONTEND": "noninteractive"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    def as_user(self, script, status=0):
        script = shlex.quote(f"set -e; export LANG=C.UTF-8; {script}")
        return self.as_root(f"runuser --login user --command {script}", status)

    def apt(self, arguments):
        return self.as_root(
            f"apt-get --yes --quiet -o Dpkg::Options::=--force-unsafe-io {arguments}"
        )

    def has(self, path):
        return os.path.lexists(self.path / path.lstrip("/"))

    def remove(self):
        shutil.rmtree(self.path)
