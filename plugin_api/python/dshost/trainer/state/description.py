"""What a resumed run must have in common with the run that saved, beyond dshost's own settings."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dshost.errors import UsageError
from dshost.trainer.context import Context
from dshost.trainer.rank import gather

Description = dict[str, Any]

SEED = "seed_everything"

_ARGUMENTS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision"),
    *("limit_train_batches", "overfit_batches", "reload_dataloaders_every_n_epochs"),
    # A validation draws from the same generators as training, as it does in Lightning.
    *("val_check_interval", "check_val_every_n_epoch"),
)
# These are no settings of an optimizer's or a scheduler's rule.
_MECHANICS = ("params", "param_names", "foreach", "fused", "capturable", "_schedulers", "_last_lr")


def _is_setting(name: str, value: Any) -> bool:
    """Folders and numbers of workers may differ between a job's nodes."""
    if type(value) in (list, tuple, dict):
        parts = value.values() if isinstance(value, dict) else value
        return all(_is_setting(name, part) for part in parts)
    is_path = isinstance(value, str) and value.startswith(("/", "~"))
    return isinstance(value, str | int | float | None) and not is_path and "worker" not in name


def _settings(values: Any, prefix: str) -> Description:
    found: Description = {}
    # OmegaConf would fail at a value that is missing, and fill in the time.
    is_lazy = hasattr(type(values), "items_ex")
    for name, value in values.items_ex(resolve=False) if is_lazy else values.items():
        if isinstance(value, Mapping):
            found |= _settings(value, f"{prefix}{name}.")
        elif _is_setting(str(name), value):
            found[f"{prefix}{name}"] = repr(value)
    return found


def describe_arguments(trainer: Any) -> Description:
    """The hyperparameters and the seed, which are known before anything is set up."""
    found = _settings(trainer.lightning_module.hparams_initial, "hparams.")
    if trainer.datamodule is not None:
        found |= _settings(trainer.datamodule.hparams_initial, "the datamodule's hparams.")
    return found | {SEED: os.environ.get("PL_GLOBAL_SEED", "none")}


def _schedulers_in(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _schedulers_in(part)


def _rules(trainer: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each parameter group and scheduler, as a prefix and the dict that holds its settings."""
    for number, optimizer in enumerate(trainer.optimizers):
        for at, group in enumerate(optimizer.param_groups):
            yield f"optimizer {number}, group {at}: ", group
    configs = trainer.lr_scheduler_configs
    for number, each in enumerate(s for c in configs for s in _schedulers_in(c.scheduler)):
        yield f"scheduler {number}: ", vars(each)


def describe_model(run: Context) -> Description:
    """Collective. Rank 0's, before any hook has run, and with the optimizers as they were made."""
    trainer = run.trainer
    ranks = "any" if run.is_invariant else str(run.place.world_size)
    found = {"the module": type(run.module).__qualname__, "ranks": ranks}
    found |= {name: str(getattr(trainer, name, None)) for name in _ARGUMENTS}
    found |= describe_arguments(trainer)
    arguments = [f"--{k}" for k in run.settings if k.startswith("model.") and k != "model.python"]
    found["the model's arguments"] = " ".join(arguments) or "none"
    found["frozen parameters"] = str(sum(not p.requires_grad for p in run.module.parameters()))
    found["optimizers"] = ", ".join(type(each).__name__ for each in trainer.optimizers)
    found["schedulers"] = (
        ", ".join(type(each.scheduler).__name__ for each in trainer.lr_scheduler_configs) or "none"
    )
    for prefix, rule in _rules(trainer):
        found |= _settings({k: v for k, v in rule.items() if k not in _MECHANICS}, prefix)
    return dict(gather(found, run.place)[0])


@contextmanager
def keeping_new_rules(trainer: Any, before: Description, now: Description) -> Iterator[None]:
    """Around the loading of optimizers and schedulers, which would undo an allowed change."""
    changed = {key for key in before.keys() & now.keys() if before[key] != now[key]}
    new = {prefix: dict(rule) for prefix, rule in _rules(trainer)}
    yield
    for prefix, rule in _rules(trainer):
        for name in (name for name in new.get(prefix, ()) if prefix + str(name) in changed):
            if name != "lr" or "initial_lr" not in rule:
                rule[name] = new[prefix][name]
        # A scheduled rate has moved from its first value, and goes on in proportion.
        if f"{prefix}initial_lr" in changed and (old := float(before[f"{prefix}initial_lr"])):
            rule["lr"] *= rule["initial_lr"] / old


def changes_between(before: Description, now: Description) -> str:
    """A line for each cause. A key that only one side has comes with another that differs."""
    changed = {
        key: f"{before[key]} -> {now[key]}" for key in now if before.get(key, now[key]) != now[key]
    }
    lines = []
    for key, change in changed.items():
        if _follows_from_another(key, changed):
            continue
        rule, _, name = key.rpartition(": ")
        if rule and name.startswith("_"):
            lines.append(f"{rule}: its {name.strip('_').replace('_', ' ')} changed")
        else:
            lines.append(f"{key.replace(': initial_lr', ': lr')}: {change}")
    return "".join(f"\n  {line}" for line in lines)


def _follows_from_another(key: str, changed: dict[str, str]) -> bool:
    """Optimizers and schedulers keep copies of their arguments, and values derived from them."""
    if not key.startswith(("optimizer ", "scheduler ")):
        return False
    rule, _, name = key.partition(": ")
    if rule.startswith("scheduler") and "schedulers" in changed:
        return True
    if name == "base_lrs":
        return any(other.endswith(": initial_lr") for other in changed)
    if name.startswith("_"):
        own = (
            other.removeprefix(f"{rule}: ") for other in changed if other.startswith(f"{rule}: ")
        )
        return any(not other.startswith(("_", "base_lrs")) for other in own)
    # OneCycleLR derives these from its max_lr, and every scheduler its first rate from initial_lr.
    source = {"lr": "initial_lr", "initial_lr": "max_lr", "min_lr": "max_lr"}.get(name)
    return f"{rule}: {source}" in changed or any(
        change == changed[key] for other, change in changed.items() if "hparams." in other
    )


def refuse_changes(run: Context, changes: str) -> None:
    if not changes:
        return
    message = (
        f"this run differs from the one that it resumes in ways that alter the result:{changes}"
    )
    if run.rank.setting("allow-changes") != "true":
        advice = "Pass --allow-changes to go on all the same, or use another run directory."
        if " data's " in changes:
            advice += " If the data is made or split at random, give that a fixed seed."
        raise UsageError(f"{message}\n{advice}")
    run.warn_once(message)
