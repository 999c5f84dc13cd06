"""Calls the hooks that a module and its callbacks override. The others cost nothing."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

from dshost.errors import UsageError
from dshost.trainer.context import Context

Hook = Callable[..., Any]
# "watchers" are the callbacks that act on metrics, and "savers" those of them that write
# checkpoints. Both may have to come after the module.
Who = Literal["all", "callbacks", "module", "not watchers", "watchers", "not savers", "savers"]

_STEPS = ("training_step", "validation_step", "test_step")
_SEARCHES = {"BatchSizeFinder": "scale_batch_size", "LearningRateFinder": "lr_find"}


def is_overridden(owner: object, name: str, base: type) -> bool:
    return name in vars(owner) or getattr(type(owner), name, None) is not getattr(base, name, None)


class Hooks:
    def __init__(self, run: Context) -> None:
        self._run = run
        self._fields = vars(run.module)  # setting a module's attribute is slow
        self._found: dict[tuple[str, Who], list[Hook]] = {}

    def refresh(self) -> None:
        """Callbacks may have been added."""
        self._found.clear()

    def count(self, name: str) -> int:
        return len(self._find(name, "all"))

    def has(self, name: str, who: Who = "all") -> bool:
        return bool(self._find(name, who))

    def call(self, name: str, *arguments: Any, who: Who = "all", **keywords: Any) -> Any:
        """Returns what the last one returns, which is the module's."""
        hooks = self._found.get((name, who))
        result = None
        for hook in self._find(name, who) if hooks is None else hooks:
            result = self.within(name, hook, *arguments, **keywords)
        return result

    def within(self, name: str, function: Hook, /, *arguments: Any, **keywords: Any) -> Any:
        """`self.log` takes its defaults from the name of the hook that is running."""
        outer, self._fields["_current_fx_name"] = self._fields["_current_fx_name"], name
        try:
            return function(*arguments, **keywords)
        finally:
            self._fields["_current_fx_name"] = outer

    def step(self, name: str) -> Hook:
        """One of the module's steps, in its precision, for a batch and its indices."""
        module, plugin = self._run.module, self._run.trainer.precision_plugin
        method = getattr(module, name)
        takes = self._run.flavour.get("utilities.signature_utils.is_param_in_hook_signature")
        first_index = 0 if takes(method, "batch_idx", min_args=2) else 1

        def step(batch: Any, *indices: int) -> Any:
            return self.within(name, method, batch, *indices[first_index:])

        if type(plugin) is not self._run.flavour.get("plugins.Precision"):
            short = {"training_step": "train", "validation_step": "val", "test_step": "test"}[name]
            step = _inside(getattr(plugin, f"{short}_step_context"), step)
        return self._profiled(f"[Strategy]{type(self._run.trainer.strategy).__name__}.{name}", step)

    def refuse_what_cannot_run(self) -> None:
        for name in _STEPS:
            if "dataloader_iter" in inspect.signature(getattr(self._run.module, name)).parameters:
                raise UsageError(
                    f"dshost does not support {name}(dataloader_iter), since it must know the "
                    "position in the data in order to resume; take `batch` instead"
                )
        plugin = type(self._run.trainer.precision_plugin)
        for name in ("pre_backward", "backward", "post_backward", "optimizer_step"):
            if not self._run.flavour.owns(next(k for k in plugin.__mro__ if name in vars(k))):
                raise UsageError(
                    f"dshost does not support {plugin.__name__}.{name}; use the module's hooks "
                    "on_before_backward, backward, on_after_backward and optimizer_step"
                )
        unshared = "_ddp_params_and_buffers_to_ignore"
        if self._run.place.world_size > 1 and getattr(self._run.module, unshared, None):
            raise UsageError(f"dshost does not support {unshared}; all ranks have the same weights")
        for name, method in _SEARCHES.items():
            kind = self._run.flavour.get(f"callbacks.{name}")
            if any(isinstance(each, kind) for each in self._run.trainer.callbacks):
                raise UsageError(
                    f"dshost does not support the callback {name}; "
                    f"call Tuner(trainer).{method} first"
                )

    def _find(self, name: str, who: Who) -> list[Hook]:
        if (name, who) not in self._found:
            self._found[name, who] = self._of_callbacks(name, who) + self._of_module(name, who)
        return self._found[name, who]

    def _of_callbacks(self, name: str, who: Who) -> list[Hook]:
        run = self._run
        kinds = run.flavour.module("callbacks")
        late = (kinds.Checkpoint, *([] if who.endswith("savers") else [kinds.EarlyStopping]))
        return [
            self._profiled(
                f"[Callback]{each.state_key}.{name}",
                functools.partial(getattr(each, name), run.trainer, run.module),
            )
            for each in (run.trainer.callbacks if who != "module" else [])
            if hasattr(kinds.Callback, name) and is_overridden(each, name, kinds.Callback)
            if who in ("all", "callbacks") or isinstance(each, late) != who.startswith("not")
        ]

    def _of_module(self, name: str, who: Who) -> list[Hook]:
        module, base = self._run.module, self._run.flavour.get("LightningModule")
        if who in ("callbacks", "watchers", "savers") or not hasattr(base, name):
            return []
        label = f"[LightningModule]{type(module).__name__}.{name}"
        return [self._profiled(label, getattr(module, name))] * is_overridden(module, name, base)

    def _profiled(self, label: str, hook: Hook) -> Hook:
        profiler = self._run.trainer.profiler
        if type(profiler) is self._run.flavour.get("profilers.PassThroughProfiler"):
            return hook
        return _inside(functools.partial(profiler.profile, label), hook)


def _inside(surroundings: Callable[[], Any], hook: Hook) -> Hook:
    def surrounded(*arguments: Any, **keywords: Any) -> Any:
        with surroundings():
            return hook(*arguments, **keywords)

    return surrounded
