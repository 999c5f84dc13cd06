"""Lightning's strategies as dshost's."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from dshost.errors import UsageError
from dshost.trainer.flavour import Flavour

_SHARDED = {
    "fsdp": ["--plugin", "zero3"],
    "fsdp_cpu_offload": ["--plugin", "zero3", "--sharded.offload", "true"],
    "deepspeed": ["--plugin", "zero2"],
    "deepspeed_stage_1": ["--plugin", "zero1"],
    "deepspeed_stage_2": ["--plugin", "zero2"],
    "deepspeed_stage_2_offload": ["--plugin", "zero2", "--sharded.offload", "true"],
    "deepspeed_stage_3": ["--plugin", "zero3"],
    "deepspeed_stage_3_offload": ["--plugin", "zero3", "--sharded.offload", "true"],
}
_FSDP_STAGES = {
    "FULL_SHARD": ["--plugin", "zero3"],
    "SHARD_GRAD_OP": ["--plugin", "zero2"],
    "HYBRID_SHARD": ["--plugin", "zero3", "--sharded.within-node", "true"],
    "NO_SHARD": [],
}
# These only tune PyTorch's DistributedDataParallel, or lift limits that dshost does not have.
_NEEDLESS = {"find_unused_parameters", "static_graph", "gradient_as_bucket_view", "bucket_cap_mb"}


@dataclass(frozen=True)
class Parallelism:
    options: tuple[str, ...] = ()
    unit_classes: tuple[type, ...] = ()  # by default, the members of lists of layers


def translate_strategy(arguments: dict[str, Any], flavour: Flavour) -> tuple[Parallelism, Any]:
    """What dshost does, and the strategy that stays with Lightning for ranks and collectives."""
    given = arguments.get("strategy", "auto")
    if isinstance(given, str):
        name = given.lower()
        if name in _SHARDED:
            return Parallelism(tuple(_SHARDED[name])), "auto"
        if name in ("auto", "single_device") or name.startswith("ddp"):
            return Parallelism(), name
        raise UsageError(
            f"dshost has no strategy='{given}'; it has auto, ddp, {', '.join(_SHARDED)}"
        )
    strategies = flavour.module("strategies")
    if type(given) is strategies.SingleDeviceStrategy:
        return Parallelism(), given
    if type(given) is strategies.DDPStrategy:
        defaults = inspect.signature(DistributedDataParallel).parameters
        unusual = {
            name: value
            for name, value in given._ddp_kwargs.items()
            if name not in defaults or value is not defaults[name].default
        }
        _refuse("DDPStrategy", {"ddp_comm_hook": given._ddp_comm_hook} | unusual)
        return Parallelism(), given
    if type(given) is strategies.FSDPStrategy:
        return _from_fsdp(given), "auto"
    raise UsageError(
        f"dshost does not support strategy={type(given).__name__}(...). Name a strategy by a "
        "string, or give one of dshost's with options=['--plugin', NAME]"
    )


def _refuse(strategy: str, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and name not in _NEEDLESS:
            raise UsageError(f"dshost does not support {strategy}({name}=...); leave it out")


def _from_fsdp(given: Any) -> Parallelism:
    rest = dict(given.kwargs)
    rest.pop("use_orig_params", None)
    policy = rest.pop("auto_wrap_policy", None)
    classes = getattr(policy, "_module_classes", None)
    recomputed = given._activation_checkpointing_kwargs.get("auto_wrap_policy")
    recomputes_units = getattr(recomputed, "_module_classes", None) == classes and bool(classes)
    options = _FSDP_STAGES.get(given.sharding_strategy.name)
    _refuse(
        "FSDPStrategy",
        rest
        | {
            "auto_wrap_policy": None if classes else policy,
            "activation_checkpointing_policy": None if recomputes_units else recomputed,
            "mixed_precision": given.mixed_precision,
            "sharding_strategy": given.sharding_strategy if options is None else None,
            "state_dict_type": None if given._state_dict_type == "full" else "sharded",
        },
    )
    words = list(options or ())
    words += ["--sharded.offload", "true"] if given.cpu_offload.offload_params else []
    words += ["--recompute", "true"] if recomputes_units else []
    return Parallelism(tuple(words), tuple(classes or ()))
