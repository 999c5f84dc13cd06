"""The processors and GPUs on which compiled code will run."""

import platform
from dataclasses import dataclass
from pathlib import Path

from dshost.export.refusal import Refusal

# The levels of the x86-64 ABI, by what /proc/cpuinfo calls their instructions.
_V2 = ("cx16", "lahf_lm", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


def own_features() -> set[str]:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, value = line.partition(":")
        if name.strip() in ("flags", "Features"):
            return set(value.split())
    return set()


@dataclass
class Processor:
    architecture: str  # as -march takes it
    features: list[str]

    @classmethod
    def choose(cls, level: str | None) -> "Processor":
        """By default the highest level of this machine, so that its vendor does not matter."""
        own = own_features()
        reached = [name for name, features in LEVELS.items() if own.issuperset(features)]
        if level is not None and level not in reached:
            raise Refusal(
                f"this {platform.machine()} machine cannot check code for --cpu {level}",
                f"It can for: {', '.join(reached) or 'its own processor only'}.",
            )
        if not reached:
            return cls("native", sorted(own))
        return cls(level or reached[-1], list(LEVELS[level or reached[-1]]))
