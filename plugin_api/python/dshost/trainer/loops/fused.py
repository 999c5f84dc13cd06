"""PyTorch's commonest optimizers through fused kernels, on the optimizer's own state."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim import optimizer as registry

from dshost.trainer.state.layouts import match_weights

_OTHER_RULES = ("amsgrad", "maximize", "differentiable", "capturable")


def knows(optimizer: Optimizer) -> bool:
    """Whether its `step` would do no more than call a closure and apply one of the known rules."""
    own_step = vars(optimizer).get("step")
    return (
        type(optimizer) in (AdamW, Adam, SGD)
        and (own_step is None or hasattr(own_step, "_wrapped_by_lr_sched"))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (registry._global_optimizer_pre_hooks or registry._global_optimizer_post_hooks)
    )


def step(optimizer: Optimizer) -> None:
    """Leaves the update to the optimizer wherever a kernel does not fit, as for its first."""
    groups = (
        [_gather(optimizer, group) for group in optimizer.param_groups]
        if knows(optimizer)
        else [None]
    )
    if None in groups:
        match_weights(optimizer)
        optimizer.step()
        return
    with torch.no_grad():
        for group, tensors in zip(optimizer.param_groups, groups, strict=True):
            if tensors and tensors[0]:
                (_sgd if type(optimizer) is SGD else _adam)(group, *tensors)
    vars(optimizer)["_opt_called"] = True  # or its scheduler warns


def _gather(optimizer: Optimizer, group: dict[str, Any]) -> list[list[Tensor]] | None:
    """The parameters that have gradients, those gradients, and each kind of their state."""
    if any(map(group.get, _OTHER_RULES)):
        return None
    if type(optimizer) is SGD:
        keys: tuple[str, ...] = ("momentum_buffer",) if group["momentum"] else ()
    else:
        keys = ("exp_avg", "exp_avg_sq", "step")
    columns: list[list[Tensor]] = [[] for _ in range(2 + len(keys))]
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        state = optimizer.state.get(parameter) or {}
        row = (parameter, gradient, *map(state.get, keys))
        is_beside_the_first = not columns[0] or parameter.get_device() == columns[0][0].get_device()
        if not is_beside_the_first or parameter.dtype is not torch.float32 or gradient.is_sparse:
            return None
        for column, tensor in zip(columns, row, strict=True):
            if not isinstance(tensor, Tensor) or not tensor.is_contiguous():
                return None
            column.append(tensor)
    return columns


def _adam(group: dict[str, Any], *columns: list[Tensor]) -> None:
    parameters, gradients, firsts, seconds, steps = columns
    torch._foreach_add_(steps, 1)
    if steps[0].is_cpu and not parameters[0].is_cpu:
        # Only an optimizer with `fused=True` counts on the GPU, where the kernel needs the counts.
        counts = torch.stack(steps).tolist()
        on_device = {count: parameters[0].new_full((), count) for count in set(counts)}
        steps = [on_device[count] for count in counts]
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        parameters,
        gradients,
        firsts,
        seconds,
        [],
        steps,
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=False,
    )


def _sgd(group: dict[str, Any], *columns: list[Tensor]) -> None:
    parameters, gradients, *momenta = columns
    torch._fused_sgd_(
        parameters,
        gradients,
        momenta[0] if momenta else [],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=float(group["lr"]),
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=False,
        is_first_step=False,
    )


def zero_gradients(optimizer: Optimizer) -> None:
    """The same as its `zero_grad`, without the profiler's and the compiler's wrappers."""
    if "zero_grad" in vars(optimizer) or type(optimizer).zero_grad is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
