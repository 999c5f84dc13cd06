"""Calls `dshost status`, `runs` and `compare`, and makes runs look as if they were elsewhere."""

import json
import os
import subprocess
import time

from harness import dshost, environment


def report(*arguments, **options):
    return json.loads(dshost(*arguments, "--json", **options).stdout)


def status(directory, **options):
    return report("status", directory, **options)


def resume(directory, status=0, **variables):
    """Runs what `dshost status` prints for that, in a shell and in another folder."""
    text = dshost("status", directory).stdout
    lines = text[text.index("\nTo ") + 1 :].partition("\n")[2]
    ended = subprocess.run(
        ["bash", "-c", lines],
        cwd="/",
        env=environment(**variables),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
        check=False,
    )
    assert ended.returncode == status, lines + ended.stderr
    return ended.stderr


def sign_from_another_node(directory, renewals=1, age=0):
    """The lock as a launcher leaves it whose kernel is not ours, dated `age` seconds back."""
    draft = directory / ".lock.new"
    draft.write_text(f"pid 1 on node7\nanother-kernel [pid:[1]] 1 42 {renewals}\n")
    os.utime(draft, (time.time() - age,) * 2)
    draft.replace(directory / ".lock")


def files_in(directory):
    """Whatever a write would change."""
    stats = {path: path.lstat() for path in [directory, *directory.rglob("*")]}
    return {path: (stat.st_ino, stat.st_size, stat.st_ctime_ns) for path, stat in stats.items()}
