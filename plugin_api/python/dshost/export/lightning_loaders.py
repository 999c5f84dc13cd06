"""Sets a LightningModule and its datamodule up, and takes their loaders."""

from collections.abc import Mapping
from typing import Any

from dshost.export.lightning_hooks import is_overridden
from dshost.export.refusal import Refusal, line_of

_STAGES = {"fit": ("train", "val"), "test": ("test",), "predict": ("predict",)}


def _only_loader(split: str, method: Any) -> Any:
    loader = method()
    # In training, Lightning gives the step a list of batches for a list of loaders, even of one.
    if split != "train" and isinstance(loader, list | tuple) and len(loader) == 1:
        loader = loader[0]
    if isinstance(loader, list | tuple | Mapping):
        raise Refusal(
            f"{method.__name__} returns a collection of loaders, but a split has one",
            "Join them with ConcatDataset, or give each a run of `dshost validate`.",
            line_of(method),
        )
    return loader


def set_up(model: Any, owners: list[Any], given: dict[str, Any]) -> dict[str, Any]:
    """A stage's loaders are taken before the next stage's setup, which may replace their data."""
    for owner in owners:
        owner.prepare_data()
    loaders: dict[str, Any] = {}
    for stage, splits in _STAGES.items():
        methods = {
            split: getattr(owner, f"{split}_dataloader")
            for split in splits
            for owner in reversed(owners)
            if split not in given and is_overridden(owner, f"{split}_dataloader")
        }
        if stage == "fit" or methods:
            for owner in owners:
                owner.setup(stage)
        if stage == "fit":
            model.configure_model()
        loaders |= {split: _only_loader(split, method) for split, method in methods.items()}
    return {split: loader for split, loader in loaders.items() if loader is not None} | given
