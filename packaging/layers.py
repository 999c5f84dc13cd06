"""Holds the folders of core/ and host/ to the order that docs/architecture.md gives them."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_MODULES = 16

# A folder may include from itself and from those after it in its own list.
SHARED = ["core/store", "core/job"]
CORE = ["core", "core/infer", "core/loop", "core/resume", "core/routine", "core/inspect"]
CORE += ["core/step", "core/exact", "core/model", "core/data", "core/sampler", "core/media"]
CORE += ["core/run", *SHARED]
HOST = ["host", "host/infer", "host/completion", "host/pack"]
HOST += ["host/check", "host/new", "host/ckpt", "host/rerun", "host/status"]
HOST += ["host/launch", "host/watch", "host/gate", "host/load", "host/plan", "host/config"]
HOST += ["host/registry", "host/base", *SHARED]

INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


def find_faults(root: Path) -> Iterator[str]:
    modules: dict[str, set[str]] = {}
    for order in (CORE, HOST):
        for path in sorted((root / order[0]).rglob("*.[ch]pp")):
            name = path.relative_to(root)
            folder = name.parent.as_posix()
            if "templates" in name.parts:
                continue
            if folder not in order:
                yield f"{name}: its folder has no place in packaging/layers.py"
                continue
            modules.setdefault(folder, set()).add(path.stem)
            allowed = order[order.index(folder) :]
            for included in INCLUDE.findall(path.read_text()):
                if "/" in included and Path(included).parent.as_posix() not in allowed:
                    yield f"{name}: {included} is not in a folder below {folder}"
    for folder, names in modules.items():
        if len(names) > MOST_MODULES:
            yield f"{folder}: {len(names)} modules are more than {MOST_MODULES}; split it"


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(ROOT)) or 0)
