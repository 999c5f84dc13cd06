"""Mimics file systems that lack a feature, with a preloaded library that refuses its calls."""

import subprocess

REFUSALS = {
    "locks": "int flock(int file, int operation) { errno = ENOSYS; return -1; }",
    "symbolic links": "int symlink(const char* a, const char* b) { errno = EPERM; return -1; }",
}


def without(feature, folder):
    """The environment of a process whose file systems have no such feature."""
    library = folder / "refusals.so"
    source = f"#include <errno.h>\n{REFUSALS[feature]}\n"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=source, text=True, check=True
    )
    return {"LD_PRELOAD": str(library)}
