"""The hooks of a LightningModule that only a Trainer would call."""

from collections.abc import Collection
from typing import Any

from dshost.export.refusal import Refusal, line_of

_CARRIED = ("on_before_batch_transfer", "on_after_batch_transfer")

_CALLBACK = "Write it as a callback plugin"
_INSTEAD = {
    "backward": "Put the change into the loss",
    "configure_callbacks": "Name dshost's own with --plugin, such as ckpt and early-stop",
    "configure_gradient_clipping": "Use --clip-norm",
    "configure_sharded_model": "Build the layers in configure_model",
    "lr_scheduler_step": "Use a scheduler of torch.optim, such as LambdaLR",
    "on_load_checkpoint": "Keep the state in a buffer",
    "on_save_checkpoint": "Keep the state in a buffer",
    "on_test_epoch_end": "Call self.log in test_step, which averages over the epoch",
    "on_validation_epoch_end": "Call self.log in validation_step, which averages over the epoch",
    "optimizer_step": "Express a warm-up as a scheduler",
    "optimizer_zero_grad": "dshost drops the gradients after each update. Remove it",
    "teardown": "Run it after dshost",
    "transfer_batch_to_device": "dshost moves the batch's tensors itself. Remove it",
}


def _is_lightnings(definition: type) -> bool:
    return definition.__module__.startswith(("lightning.", "pytorch_lightning."))


def is_lightning_module(model: object) -> bool:
    """By name, since it may come from either of two packages, and neither need be installed."""
    return any(c.__name__ == "LightningModule" and _is_lightnings(c) for c in type(model).__mro__)


def is_overridden(owner: object, name: str) -> bool:
    definers = [c for c in type(owner).__mro__ if name in vars(c)]
    return name in vars(owner) or (bool(definers) and not _is_lightnings(definers[0]))


def refuse_lost_hooks(model: Any, datamodule: Any, ignore: Collection[str]) -> None:
    if not model.automatic_optimization:
        raise Refusal(
            "manual optimization cannot be exported: dshost runs backward and the optimizer itself",
            "Return one loss from training_step. Optimizers that take turns need a model in C++.",
            line_of(model.training_step),
        )
    for owner in (model, datamodule):
        offered = {name for c in type(owner).__mro__ if _is_lightnings(c) for name in vars(c)}
        for name in sorted(offered):
            is_hook = name in _INSTEAD or (name.startswith("on_") and name not in _CARRIED)
            if is_hook and name not in ignore and is_overridden(owner, name):
                raise Refusal(
                    f"the hook {name} would never be called",
                    f"{_INSTEAD.get(name, _CALLBACK)}, or go without it: --ignore {name}",
                    line_of(getattr(owner, name)),
                )
