"""`--replay on`: training_step and its backward pass as one graph, without hooks or the update."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from dshost.errors import UsageError
from dshost.trainer.context import Context
from dshost.trainer.loops.hooks import Hook
from dshost.trainer.loops.logged import Logged
from dshost.trainer.state.attributes import Attributes
from dshost.trainer.state.weights import Weights

_MOST_LOGGED = 64


@dataclass
class _Effects:
    """What the step does outside its graph, which must be the same each time."""

    logs: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    used: list[int] = field(default_factory=list)  # the parameters that get gradients


class _Differentiated(torch.autograd.Function):
    """A loss whose gradients have been worked out already."""

    @staticmethod
    def forward(
        context: Any, loss: Tensor, scale: float, gradients: list[Tensor], *_: Tensor
    ) -> Tensor:
        context.scale, context.gradients = scale, gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *torch._foreach_mul(context.gradients, seed / context.scale)


def _refusal(reason: str) -> UsageError:
    return UsageError(f"--replay on is not possible with {reason}; leave --replay out")


class ReplayedStep:
    def __init__(self, run: Context, logged: Logged, weights: Weights) -> None:
        if not run.module.automatic_optimization:
            raise _refusal("manual optimisation")
        if weights.units.are_in_use:
            raise _refusal("--recompute or stage 3 of sharding")
        self._run = run
        self._logged = logged
        self._parameters = list(run.module.parameters())
        # A graph's own tensors last only until the next graph runs.
        self._gradients = [
            torch.zeros_like(each) if each.requires_grad else None for each in self._parameters
        ]
        self._numbers = torch.zeros(1 + _MOST_LOGGED, device=run.place.device)
        self._scale = torch.ones((), device=run.place.device)
        self._effects: dict[Any, _Effects] = {}  # by the batch's shapes

    def run(self, step: Hook, batch: Any, index: int) -> Tensor:
        """Collective. Returns the loss."""
        leaves, structure = tree_flatten(dict(batch) if isinstance(batch, Mapping) else batch)
        if other := next((leaf for leaf in leaves if not isinstance(leaf, Tensor)), None):
            raise _refusal(f"a batch that holds a {type(other).__name__}")
        wanted = [i for i, each in enumerate(self._parameters) if each.requires_grad]
        if any(
            (gradient is None) == each.requires_grad
            for gradient, each in zip(self._gradients, self._parameters, strict=True)
        ):
            raise _refusal("parameters that are frozen or unfrozen during the run")
        kind = tuple(leaf.shape for leaf in leaves)
        steps_done = self._run.rank.steps_done()
        scale = self._run.rank.loss_scale()[0]
        self._scale.fill_(scale)

        def queue(inputs: list[Tensor]) -> None:
            with self._counting_ahead(self._run.rank.steps_done() - steps_done) as ahead:
                effects = self._queue(
                    step, tree_unflatten(inputs, structure), index + ahead, wanted
                )
            if self._effects.setdefault(kind, effects) != effects:
                raise _refusal("a step that logs other names, or uses other weights, each time")

        held = [each for each in self._gradients if each is not None]
        self._run.rank.replay(leaves, [self._numbers, *held, *self._run.module.buffers()], queue)
        effects = self._effects[kind]
        for at, (name, arguments, keywords) in enumerate(effects.logs, 1):
            log = self._run.module.log
            vars(self._run.module)["_current_fx_name"] = "training_step"
            log(name, self._numbers[at], *arguments, **keywords)
        vars(self._run.module)["_current_fx_name"] = None
        gradients, parameters = (
            [each[i] for i in effects.used] for each in (self._gradients, self._parameters)
        )
        return _Differentiated.apply(self._numbers[0], scale, gradients, *parameters)  # type: ignore[no-any-return,no-untyped-call]

    def _queue(self, step: Hook, batch: Any, index: int, wanted: list[int]) -> _Effects:
        attributes = Attributes(self._run, reads_tensors=False)  # a capture cannot wait
        attributes.note_baseline()
        recording = self._logged.recording = []
        try:
            loss = step(batch, index)
        finally:
            self._logged.recording = None
        if not isinstance(loss, Tensor):
            raise _refusal("a training_step that returns something other than its loss")
        if changed := attributes.first_change():
            raise _refusal(f"a training_step that changes {changed}")
        if len(recording) > _MOST_LOGGED:
            raise _refusal(f"more than {_MOST_LOGGED} logged values a step")

        effects = _Effects()
        parameters = [self._parameters[i] for i in wanted]
        gradients = torch.autograd.grad(loss * self._scale, parameters, allow_unused=True)
        with torch.no_grad():
            self._numbers[0].copy_(loss.reshape(()))
            for at, (arguments, keywords) in enumerate(recording, 1):
                given = dict(zip(("name", "value"), arguments, strict=False)) | keywords
                name, value = given.pop("name"), given.pop("value")
                if isinstance(value, Tensor):
                    self._numbers[at].copy_(value.reshape(()))
                else:
                    self._numbers[at].fill_(value)
                effects.logs.append((name, arguments[2:], given))
            for i, gradient in zip(wanted, gradients, strict=True):
                if gradient is not None and (kept := self._gradients[i]) is not None:
                    kept.copy_(gradient)
                    effects.used.append(i)
        return effects

    @contextmanager
    def _counting_ahead(self, ahead: int) -> Iterator[int]:
        """The core's counts are far ahead during a capture, so a step that reads them shows it."""
        epochs = self._run.trainer.fit_loop
        steps = epochs.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        counts = (steps.total, epochs.epoch_progress.current)
        for count in counts:
            count.completed += ahead
        try:
            yield ahead
        finally:
            for count in counts:
                count.completed -= ahead
