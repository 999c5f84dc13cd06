"""A PyTorch optimizer, with its groups and its scheduler, as dshost's settings."""

from dataclasses import dataclass, field
from typing import Any

import torch

from dshost.export.refusal import Line, Refusal, log
from dshost.export.schedules import Schedule, base_rate, schedules_of
from dshost.export.source import Settings, Source
from dshost.export.weights import Weight

_NAMES: dict[type, str] = {
    torch.optim.SGD: "sgd",
    torch.optim.Adam: "adam",
    torch.optim.AdamW: "adamw",
}


@dataclass
class Optimization:
    settings: Settings = field(default_factory=dict)
    optimizers: list[str] = field(default_factory=list)  # their names, if there are several
    tables: list[tuple[float, ...]] = field(default_factory=list)  # of recorded schedules


@dataclass
class _Rule:
    """One of dshost's optimizers. Its groups may differ in their rate, and in having no decay."""

    settings: Settings
    schedule: Schedule
    rate: float
    decay: float
    members: list[Weight] = field(default_factory=list)

    def admits(self, other: "_Rule") -> bool:
        # A floor on the rate does not scale with it.
        scales = self.rate == other.rate or not self.schedule.settings.get("min-lr")
        decays = self.decay == other.decay or 0 in (self.decay, other.decay)
        return (
            (self.settings, self.schedule) == (other.settings, other.schedule) and scales and decays
        )


def _hyperparameters(name: str, group: dict[str, Any], line: Line | None) -> Settings:
    for option in ("amsgrad", "maximize", "differentiable"):
        if group.get(option):
            raise Refusal(f"dshost's optimizers lack {option}=True", "Leave it out.", line)
    if name == "sgd":
        return {"name": name} | {key: group[key] for key in ("momentum", "dampening", "nesterov")}
    beta1, beta2 = map(float, group["betas"])
    name = "adamw" if group.get("decoupled_weight_decay") else name
    return {"name": name, "beta1": beta1, "beta2": beta2, "eps": group["eps"]}


def _rules(source: Source, weights: list[Weight], settings: Settings) -> list[_Rule]:
    optimizer, line = source.optimizer, source.optimizer_line
    assert optimizer is not None
    if type(optimizer) not in _NAMES:
        raise Refusal(
            f"dshost has no optimizer like {type(optimizer).__name__}",
            "Export with torch.optim's SGD, Adam or AdamW; --optim.name can then name a plugin.",
            line,
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise Refusal("the optimizer's hooks would be lost", "Write a callback plugin.", line)
    if optimizer.state:
        raise Refusal("the optimizer's state would be lost", "Export with a new optimizer.", line)

    by_tensor = {id(weight.tensor): weight for weight in weights if not weight.is_buffer}
    schedules = schedules_of(optimizer, source.scheduler, settings, line)
    rules: list[_Rule] = []
    for group, schedule in zip(optimizer.param_groups, schedules, strict=True):
        if any(id(tensor) not in by_tensor for tensor in group["params"]):
            problem = "the optimizer holds a tensor that is not a parameter of the model"
            raise Refusal(problem, "Make it an nn.Parameter of one of the modules.", line)
        members = [by_tensor[id(x)] for x in group["params"] if x.requires_grad]
        hyperparameters = _hyperparameters(_NAMES[type(optimizer)], group, line)
        own = _Rule(hyperparameters, schedule, base_rate(group), group["weight_decay"])
        if own.rate == 0 and any(schedule.factors):
            problem = "a group starts at a learning rate of 0, which its scheduler raises"
            raise Refusal(problem, "Give the optimizer the highest learning rate.", line)
        if not members or own.rate == 0:
            continue
        rule = next((rule for rule in rules if rule.admits(own)), own)
        if rule is own:
            rules.append(own)
        rule.decay = max(rule.decay, own.decay)
        rule.members += members
        for weight in members:
            weight.rate_scale, weight.decays = own.rate / rule.rate, own.decay != 0
    return rules


def plan_optimization(source: Source, weights: list[Weight], settings: Settings) -> Optimization:
    """Also tells each weight how it is trained."""
    plan = Optimization()
    if source.optimizer is None:
        log.info("no optimizer was given, so dshost's default applies")
        return plan
    rules = _rules(source, weights, settings)
    for weight in weights:
        weight.trained = False
    for number, rule in enumerate(rules):
        name = f"group{number}" if len(rules) > 1 else None
        for weight in rule.members:
            # Where no group decays, a later --optim.weight-decay is meant for all.
            weight.trained, weight.optimizer = True, name
            weight.decays = weight.decays or rule.decay == 0
        schedule = dict(rule.schedule.settings)
        if rule.schedule.factors:
            schedule["table"] = len(plan.tables)
            plan.tables.append(rule.schedule.factors)
        optimizer = rule.settings | {"lr": rule.rate, "weight-decay": rule.decay}
        for scope, values in (("optim", optimizer), ("sched", schedule)):
            prefix = f"{scope}.{name}." if name else f"{scope}."
            plan.settings |= {prefix + key: value for key, value in values.items()}
        plan.optimizers += [name] if name else []
    return plan
