"""`self.log`. Values reach Lightning's callbacks and loggers as usual, and dshost's history too."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dshost.factory import metric_name
from dshost.trainer.context import Context
from dshost.trainer.patching import patched
from dshost.trainer.rank import gather

_REDUCTIONS: dict[Any, str] = {
    **{name: name for name in ("mean", "sum", "max", "min")},
    torch.mean: "mean",
    torch.sum: "sum",
    torch.max: "max",
    torch.min: "min",
    "avg": "mean",
    sum: "sum",
    max: "max",
    min: "min",
}
_COMBINE: dict[str, Any] = {"mean": sum, "sum": sum, "max": max, "min": min}


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class Spec(NamedTuple):
    """How one name is logged from one hook."""

    hook: str
    loader: int | None
    name: str
    step_name: str | None  # None if it is not logged at that level
    epoch_name: str | None
    reduction: str
    to_bar: bool
    to_loggers: bool
    is_whole: bool  # each rank logs the total of all, so the totals must not be added up


class Series:
    """Its values in this epoch, on this rank."""

    def __init__(self, spec: Spec, split: str) -> None:
        self.spec = spec
        self.total = {"max": -math.inf, "min": math.inf}.get(spec.reduction, 0.0)
        self.weight = 0.0
        self.metric: Any = None  # a torchmetrics object, which keeps the total itself
        self.row_name = f"{split}/{metric_name(split, spec.name)}"

    def add(self, value: float, weight: float) -> None:
        reduction = self.spec.reduction
        term = value * weight if reduction == "mean" else value
        self.total = _COMBINE[reduction]((self.total, term))
        self.weight += weight


class Scope:
    """What is logged during training, or during an evaluation."""

    def __init__(self, split: str) -> None:
        self.split = split
        self.series: dict[Spec, Series] = {}
        self.step_values: dict[str, Tensor] = {}  # for the loggers
        self.loader: int | None = None
        self.batch_size = 1


def _number(value: Tensor | float) -> float:
    return value.item() if isinstance(value, Tensor) else value


class Logged:
    def __init__(self, run: Context) -> None:
        self._run = run
        self._connector = run.trainer._logger_connector
        self._fields = vars(run.module)
        self._specs: dict[tuple[Any, ...], Spec] = {}
        self._unread: list[tuple[Series, Tensor | float, int]] = []
        self._metric_class: Any = run.flavour.get("core.module.Metric")
        self._settled: dict[Spec, Tensor] = {}  # what torchmetrics objects have computed
        self.scope = self.training = Scope("train")
        self.recording: list[tuple[tuple[Any, ...], dict[str, Any]]] | None = None

        base = run.flavour.get("LightningModule")
        theirs = base.log

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def log(module: Any, *arguments: Any, **keywords: Any) -> None:
            if module._trainer is not run.trainer or run.place.command == "predict":
                theirs(module, *arguments, **keywords)
            elif self.recording is not None:
                # The step may go on to change a tensor in place.
                self.recording.append(tree_map_only(Tensor, _copy, (arguments, keywords)))
            elif not run.trainer.barebones:
                self.log(*arguments, **keywords)

        run.cleanup.enter_context(patched(base, log=log))

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        scope = self.scope
        hook = self._fields["_current_fx_name"]
        key = (
            hook,
            scope.loader,
            name,
            on_step,
            on_epoch,
            reduce_fx,
            prog_bar,
            logger,
            add_dataloader_idx,
            sync_dist,
        )
        spec = self._specs.get(key) or self._specs.setdefault(key, self._specify(*key))
        series = scope.series.get(spec) or scope.series.setdefault(spec, Series(spec, scope.split))

        if isinstance(value, self._metric_class):
            series.metric = value
            value = value._forward_cache
            if spec.step_name is None or not isinstance(value, Tensor) or value.numel() != 1:
                return
        elif rank_zero_only and self._run.place.rank != 0:
            return
        value = own = self._one_number(name, value, enable_graph)
        self._unread.append((series, own, scope.batch_size if batch_size is None else batch_size))

        is_final = hook.endswith("_epoch_end")
        if sync_dist and not rank_zero_only and (spec.step_name or is_final):
            strategy = self._run.trainer.strategy
            value = strategy.reduce(own.clone(), sync_dist_group, reduce_op=spec.reduction)
        visible = self._connector._callback_metrics
        if is_final:
            visible[spec.name] = value
        elif spec.step_name is not None:
            if spec.to_loggers:
                scope.step_values[spec.step_name] = value
                self._connector._logged_metrics[spec.step_name] = value
            if scope.split == "train":
                visible[spec.name] = visible[spec.step_name] = value

    def _specify(
        self,
        hook: str | None,
        loader: int | None,
        name: str,
        on_step: bool | None,
        on_epoch: bool | None,
        reduce_fx: Any,
        to_bar: bool,
        to_loggers: bool | None,
        names_loader: bool,
        sync_dist: bool,
    ) -> Spec:
        flavour = self._run.flavour
        refusal = flavour.get("utilities.exceptions.MisconfigurationException")
        if hook is None:
            raise refusal(f"self.log('{name}', ...) was called outside the Trainer's hooks")
        rules = flavour.get("trainer.connectors.logger_connector.fx_validator._FxValidator")
        on_step, on_epoch = rules.check_logging_and_get_default_levels(hook, on_step, on_epoch)
        reduction = _REDUCTIONS.get(reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx)
        if reduction is None:
            raise refusal(f"the reduce_fx of self.log('{name}', ...) must be mean, sum, max or min")
        if not (on_step or on_epoch):
            raise refusal(f"self.log('{name}', ...) needs on_step or on_epoch")
        suffix = f"/dataloader_idx_{loader}" if names_loader and loader is not None else ""
        step_name, epoch_name = (
            (f"{name}_{level}" if on_step and on_epoch else name) + suffix if is_on else None
            for level, is_on in (("step", on_step), ("epoch", on_epoch))
        )
        return Spec(
            hook,
            loader,
            name + suffix,
            step_name,
            epoch_name,
            reduction,
            to_bar,
            to_loggers is not False,
            reduction == "sum" and hook.endswith("_epoch_end") and not sync_dist,
        )

    def _one_number(self, name: str, value: Any, keeps_graph: bool) -> Tensor:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = (value if keeps_graph else value.detach()).clone()
            if value.dtype not in (torch.float32, torch.float64):
                value = value.float()
            return value.squeeze() if value.ndim else value  # type: ignore[no-any-return]
        if isinstance(value, Number):
            return torch.tensor(float(value), device=self._run.place.device)  # type: ignore[arg-type]
        kind = (
            f"a tensor of shape {tuple(value.shape)}"
            if isinstance(value, Tensor)
            else type(value).__name__
        )
        raise ValueError(
            f"self.log('{name}', ...) takes one number or a metric, but was given {kind}"
        )

    def fetch(self) -> None:
        """For when the GPU has been waited for anyway. A later read would wait for the update."""
        self._unread = [(series, _number(each), weight) for series, each, weight in self._unread]

    def read_batch(self, loss: float | None = None) -> None:
        """Reading a value waits for a GPU, so that is left until a batch is done."""
        # Under --invariant every rank has every value.
        reports = self._run.place.rank == 0 or not self._run.is_invariant
        is_training = self.scope.split == "train" and reports
        for series, logged, weight in self._unread:
            spec, value = series.spec, _number(logged)
            if spec.epoch_name is not None and series.metric is None:
                series.add(value, weight)
            if spec.step_name is None:
                continue
            if spec.to_bar:
                self._connector._progress_bar_metrics[spec.step_name] = value
            # The core logs the loss that is trained on.
            if is_training and series.row_name != "train/loss":
                self._run.rank.log_metric(series.row_name, value, 1)
            elif is_training and value != loss:
                self._run.rank.log_metric("train/logged_loss", value, 1)
        self._unread.clear()

    def settle_epoch(self) -> dict[Spec, Tensor]:
        """Collective. The epoch's values over all ranks, which callbacks can then read."""
        self.read_batch()
        scope, place = self.scope, self._run.place
        own = {spec: (s.total, s.weight) for spec, s in scope.series.items() if s.weight > 0}
        everyones = gather(own, place)[: 1 if self._run.is_invariant else None]
        values = {}
        for spec in dict.fromkeys(spec for theirs in everyones for spec in theirs):
            totals, weights = zip(*(each[spec] for each in everyones if spec in each), strict=True)
            total = _COMBINE[spec.reduction](totals)
            total /= len(totals) if spec.is_whole else 1
            mean = total / sum(weights) if spec.reduction == "mean" else total
            values[spec] = torch.tensor(mean, device=place.device)
        for spec, series in scope.series.items():
            if series.metric is not None and spec.epoch_name is not None:
                # A hook may have reset it since.
                if series.metric.update_called or spec not in self._settled:
                    self._settled[spec] = self._one_number(
                        spec.name, series.metric.compute(), False
                    )
                values[spec] = self._settled[spec]

        for spec, value in values.items():
            self._connector._callback_metrics.update({spec.name: value, spec.epoch_name: value})
            if spec.to_loggers:
                self._connector._logged_metrics[spec.epoch_name] = value
            if spec.to_bar:
                self._connector._progress_bar_metrics[spec.epoch_name] = value.item()
        return values

    def report_epoch(self, values: dict[Spec, Tensor]) -> None:
        """To Lightning's loggers and to dshost's history."""
        self._connector.log_metrics({s.epoch_name: v for s, v in values.items() if s.to_loggers})
        split = self.scope.split
        for spec, value in values.items() if self._run.place.rank == 0 else ():
            name = f"{split}/{metric_name(split, spec.name)}"
            if split == "train":
                name = name.removesuffix("_epoch") + "_epoch"
            self._run.rank.log_metric(name, value.item(), 1)

    def reset_epoch(self) -> None:
        for series in self.scope.series.values():
            if series.metric is not None:
                series.metric.reset()
        self.scope.series.clear()
        self.scope.step_values.clear()
        self._settled.clear()

    @contextmanager
    def evaluating(self, split: str) -> Iterator[Scope]:
        self.read_batch()
        outer, self.scope = self.scope, Scope(split)
        try:
            yield self.scope
        finally:
            self._unread.clear()
            self.scope = outer

    def state(self, scope: Scope) -> dict[str, Any]:
        paths = {id(part): path for path, part in self._run.module.named_modules()}
        shown = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
        return {
            "series": [
                (tuple(spec), each.total, each.weight, paths.get(id(each.metric)))
                for spec, each in scope.series.items()
            ],
            "step values": dict(scope.step_values),
            "shown": {name: dict(getattr(self._connector, name)) for name in shown},
        }

    def load_state(self, scope: Scope, state: dict[str, Any]) -> None:
        for fields, total, weight, path in state["series"]:
            series = scope.series[Spec(*fields)] = Series(Spec(*fields), scope.split)
            series.total, series.weight = total, weight
            series.metric = None if path is None else self._run.module.get_submodule(path)
        scope.step_values.update(state["step values"])
        for name, values in state["shown"].items():
            getattr(self._connector, name).update(values)
