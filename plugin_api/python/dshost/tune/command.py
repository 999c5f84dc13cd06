"""The dshost command that every trial is a variation of."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dshost.tune.errors import UsageError
from dshost.tune.space import Value, canonical

Settings = dict[str, Any]

# What a search decides itself, and why.
RESERVED = {
    "run-dir": "each trial gets a directory of its own",
    "resume": "trials resume by themselves; --init-from starts them from given weights",
    "stop-at-step": "a trial must come to an end; use --max-steps",
    "max-time": "a trial must come to an end; use --max-steps",
    "tune.socket": "that is how the search reaches a trial",
    **dict.fromkeys(("nodes", "node-rank", "rendezvous"), "a trial runs on one node"),
    **dict.fromkeys(("dry-run", "print-config", "help", "version"), "it would train nothing"),
}

# A trial saves at each validation and keeps the newest, in full, whatever the site's defaults say.
RETENTION: dict[str, Value] = {
    "ckpt.keep": 1,
    "ckpt.top-k": 0,
    "ckpt.every-epochs": 0,
    "ckpt.permanent-every": 0,
    "ckpt.best-only": False,
    "ckpt.weights-only": False,
}
# In a dry run's rows, these tell what the site's defaults have set, and what the model's.
SITE_MARK = " (site)"
MODEL_MARK = " the manifest of '"

# By these a trial would take itself for a task of the job that the search runs in.
LAUNCHER_PREFIXES = ("SLURM_", "TORCHELASTIC_", "PET_", "OMPI_", "PMI_", "PMIX_", "MASTER_")
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")


def trial_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(LAUNCHER_PREFIXES) and name not in LAUNCHER_VARIABLES
    }


def as_flags(values: Mapping[str, Value]) -> list[str]:
    """One word each, so that a value is never taken for an option."""
    return [f"--{key}={as_text(value)}" for key, value in values.items()]


def as_text(value: Value) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)


def error_in(stderr: str) -> str:
    return stderr.rpartition("dshost: error: ")[2].strip()


def find_program(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise UsageError(
            f"cannot find the program {name!r}; put dshost on PATH, or begin its arguments "
            "with its path, as in -- /opt/dshost/bin/dshost MODEL"
        )
    return str(Path(found).absolute())


@dataclass(frozen=True)
class Command:
    program: str
    arguments: tuple[str, ...] = field(repr=False)  # they may hold secrets
    cwd: Path
    adds_ckpt: bool = False

    @staticmethod
    def parse(arguments: Sequence[str]) -> "Command":
        """The arguments may begin with the program, and with `fit`, as they would in a shell."""
        words = list(arguments)
        program = words.pop(0) if words and Path(words[0]).name == "dshost" else "dshost"
        if words[:1] == ["fit"]:
            del words[0]
        if not words or "--" in words:
            raise UsageError("give dshost's arguments after one --, as in -- fashion_mnist")
        if words[0] in ("validate", "test", "predict"):
            raise UsageError(f"a search trains, so leave {words[0]!r} out of dshost's arguments")
        command = Command(find_program(program), tuple(words), Path.cwd())
        for name, reason in RESERVED.items():
            if command.has_flag(name):
                raise UsageError(f"leave --{name} out of dshost's arguments: {reason}")
        return command

    def has_flag(self, name: str) -> bool:
        return any(canonical(word.partition("=")[0]) == f"--{name}" for word in self.arguments)

    def with_defaults(self, values: Mapping[str, Value]) -> "Command":
        """The user's own flags come later, and win."""
        return replace(self, arguments=(*as_flags(values), *self.arguments))

    def for_trials(self, own: Settings) -> "Command":
        """Gives a trial an end and our retention, unless the user's `own` settings say more."""
        command = self.with_defaults({"max-time": own.get("max-time")})
        if "ckpt" in (*own["plugin"], *own["no-plugin"]):
            return command
        return replace(command.with_defaults({"plugin": "ckpt", **RETENTION}), adds_ckpt=True)

    def line(self, verb: str, values: Mapping[str, Value]) -> list[str]:
        # A config file may name the slurm plugin, which would requeue the whole search's job.
        ours = ["--plugin=tune", "--no-plugin=slurm"]
        return [self.program, verb, *self.arguments, *as_flags(values), *ours]

    def resolve(self, values: Mapping[str, Value]) -> Settings:
        """Every setting, once dshost has checked them against the plugins' manifests."""
        settings: Settings = json.loads(self._ask("--print-config", values))
        return settings

    def resolve_own(self, values: Mapping[str, Value]) -> Settings:
        """The same without the site's defaults, which may change under a search at any time."""
        settings = self.resolve(values)
        rows = self._ask("--dry-run", values).split("\n")
        by_site = [row.split()[:2] for row in rows if row.endswith(SITE_MARK)]
        # To give a plugin an option is to ask for the plugin.
        by_user = [row for row in rows if not row.endswith(SITE_MARK) and MODEL_MARK not in row]
        configured = {row.partition(".")[0] for row in by_user}
        wants_ckpt = "ckpt" in configured or any(
            r.split()[:2] == ["plugin", "ckpt"] for r in by_user
        )
        dropped = {key for key, _ in by_site} - {"accelerator"}
        own = {key: value for key, value in settings.items() if key not in dropped}
        # A site may leave out the default callbacks; a user who does so shows in no-plugin.
        own["plugin"] = [
            name
            for name in settings["plugin"]
            if name not in ("progress", "logger")
            and (name != "ckpt" or wants_ckpt)
            and (["plugin", name] not in by_site or name in configured)
        ]
        own["no-plugin"] = [
            name for name in settings["no-plugin"] if ["no-plugin", name] not in by_site
        ]
        return own

    def _ask(self, flag: str, values: Mapping[str, Value]) -> str:
        result = subprocess.run(
            [*self.line("fit", values), flag],
            cwd=self.cwd,
            env=trial_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if result.returncode != 0:
            error = error_in(result.stderr.decode(errors="replace"))
            raise UsageError(error or f"{self.program} ended with status {result.returncode}")
        return result.stdout.decode(errors="replace")

    def for_one_run(self, settings: Settings) -> Settings:
        """A trial's settings without what the search added to them."""
        added = ("tune", "ckpt") if self.adds_ckpt else ("tune",)
        dropped = {"run-dir", *added} | (set() if self.has_flag("threads") else {"threads"})
        own = {key: value for key, value in settings.items() if key.split(".")[0] not in dropped}
        own["plugin"] = [name for name in own["plugin"] if name not in added]
        excluded = [name for name in own.pop("no-plugin", ()) if name != "slurm"]
        return own | ({"no-plugin": excluded} if excluded else {})
