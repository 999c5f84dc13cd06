"""A training step, from the forward pass to the update, under automatic or manual optimisation."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dshost.loading import Item
from dshost.trainer.context import Context
from dshost.trainer.loops import fused
from dshost.trainer.loops.feed import Feed, size_of
from dshost.trainer.loops.gradients import Gradients
from dshost.trainer.loops.hooks import Hook, Hooks
from dshost.trainer.loops.logged import Logged
from dshost.trainer.loops.replay import ReplayedStep
from dshost.trainer.patching import patched
from dshost.trainer.state.layouts import match_weights
from dshost.trainer.state.weights import Weights


class Optimization:
    def __init__(self, run: Context, hooks: Hooks, logged: Logged, weights: Weights) -> None:
        self._run = run
        self._hooks = hooks
        self._logged = logged
        self._weights = weights
        self._trainer = run.trainer
        self._loop = run.trainer.fit_loop.epoch_loop
        self._gradients = Gradients(run, weights)
        self._replayed: ReplayedStep | None = None
        self._training_step: Hook
        self.rate = 0.0  # of the first optimizer's first group
        self.last_loss: float | None = None  # of the last batch

        # These are what `manual_backward` and a LightningOptimizer's `step` call.
        replacements = {"backward": self._manual_backward, "optimizer_step": self._step_optimizer}
        run.cleanup.enter_context(patched(run.trainer.strategy, **replacements))

    def refresh(self) -> None:
        self._training_step = self._hooks.step("training_step")
        self._gradients.refresh(is_plain=not self._hooks.has("backward"))
        if self._run.settings["replay"] == "on" and self._replayed is None:
            self._replayed = ReplayedStep(self._run, self._logged, self._weights)

    def take(self, feed: Feed, item: Item, index: int) -> tuple[Any, int]:
        """The batch for the hooks and for `run`, and its samples."""
        batch = feed.batch_of(item)
        return batch, size_of(batch) or 1

    def count_samples(self, own: int) -> int:
        """Those of a step on all ranks."""
        return own * self._run.place.world_size

    def run(self, batch: Any, index: int, accumulates: bool, is_last: bool) -> Any:
        """Returns the outputs that on_train_batch_end is given."""
        self.last_loss = None
        self._note_rate()
        if batch is None and self._run.place.world_size == 1:
            return None
        self._gradients.begin_batch()
        if self._weights.shards is not None:
            self._weights.move_to_core()
        if not self._run.module.automatic_optimization:
            return self._run_manually(batch, index)

        outputs: list[dict[str, Any]] = []

        def closure() -> Tensor | None:
            with torch.enable_grad():
                outputs.append(self._forward_and_backward(batch, index, accumulates, is_last))
            return outputs[-1].get("loss")

        if accumulates:
            closure()
            return outputs[-1]
        trainer = self._trainer
        steps = self._loop.automatic_optimization.optim_progress.optimizer.step
        steps.increment_ready()
        if self._hooks.has("optimizer_step"):
            optimizer = trainer.strategy._lightning_optimizers[0]
            self._hooks.call("optimizer_step", trainer.current_epoch, index, optimizer, closure)
        else:
            self._step_optimizer(trainer.optimizers[0], closure)
        steps.increment_completed()
        if not outputs:
            raise self._misuse("optimizer_step must call its closure, or give it to optimizer.step")
        return outputs[-1]

    def _forward_and_backward(
        self, batch: Any, index: int, accumulates: bool, is_last: bool
    ) -> dict[str, Any]:
        count = self._trainer.accumulate_grad_batches
        if batch is None:
            returned = None
        elif self._replayed is not None and not is_last:
            returned = self._replayed.run(self._training_step, batch, index)
        else:
            returned = self._training_step(batch, index)
        output = self._output_of(returned)
        loss = output.get("loss")
        if loss is not None:
            output["loss"] = loss.detach() / count
        if self._loop.automatic_optimization._skip_backward:
            return output

        if index % count == 0:
            self._zero_gradients(index)
        if loss is None:
            self._gradients.backward(None, lambda _: None, last=not accumulates)
        else:
            self._backward(loss if count == 1 else loss / count, not accumulates, count)
        return output

    def _output_of(self, returned: Any) -> dict[str, Any]:
        if isinstance(returned, Mapping) and returned.get("loss") is None:
            raise self._misuse("the dict that training_step returns must have a 'loss'")
        return self._as_dict(returned)

    def _zero_gradients(self, index: int) -> None:
        optimizer = self._trainer.optimizers[0]
        self._hooks.call("on_before_zero_grad", optimizer)
        if self._hooks.has("optimizer_zero_grad"):
            self._hooks.call("optimizer_zero_grad", self._trainer.current_epoch, index, optimizer)
        else:
            fused.zero_gradients(optimizer)

    def _backward(
        self, loss: Tensor, last: bool, share: int, *arguments: Any, **keywords: Any
    ) -> None:
        hooks = self._hooks
        hooks.call("on_before_backward", loss)
        module = self._run.module
        value = self._gradients.backward(
            loss, lambda seeded: module.backward(seeded, *arguments, **keywords), last, share
        )
        self.last_loss = value
        if not loss.is_cpu:
            self._logged.fetch()
        hooks.call("on_after_backward")

    def _run_manually(self, batch: Any, index: int) -> dict[str, Any]:
        steps = self._loop.manual_optimization.optim_step_progress
        for optimizer in self._trainer.strategy._lightning_optimizers:
            optimizer._on_before_step = steps.increment_ready
            optimizer._on_after_step = steps.increment_completed
        output = self._as_dict(self._training_step(batch, index))
        return output | ({"loss": output["loss"].detach()} if "loss" in output else {})

    def _manual_backward(
        self, loss: Tensor, _optimizer: Any, *arguments: Any, **keywords: Any
    ) -> Tensor:
        self._backward(loss, True, 1, *arguments, **keywords)
        self._run.rank.enter("forward")
        return loss.detach()

    def _step_optimizer(
        self, optimizer: Optimizer, closure: Callable[[], Any], _model: Any = None, **keywords: Any
    ) -> Any:
        def prepared() -> Any:
            loss = closure()
            self._hooks.call("on_before_optimizer_step", optimizer)
            self._clip(optimizer)
            return self._agreed(loss) if isinstance(optimizer, torch.optim.LBFGS) else loss

        shards = self._weights.shards
        if shards is not None:
            result = prepared()
            shards.refuse_whole_gradients()
            self._weights.move_to_core()
            with shards.in_place_of_weights(optimizer):
                self._update(optimizer)
        elif fused.knows(optimizer) and not keywords:
            result = prepared()
            self._update(optimizer)
        else:

            def matched() -> Any:
                loss = prepared()
                match_weights(optimizer)
                return loss

            result = optimizer.step(closure=matched, **keywords)
        self._note_rate()
        self._gradients.end_pass(updated=True)
        return result

    def _update(self, optimizer: Optimizer) -> None:
        fused.step(optimizer)

    def _note_rate(self) -> None:
        for group in self._trainer.optimizers[0].param_groups[:1]:
            self.rate = float(group.get("lr") or 0)

    def _agreed(self, loss: Tensor | None) -> Tensor | None:
        """LBFGS decides by the loss how often to call its closure, and ranks must decide alike."""
        ranks = self._run.place.world_size
        if loss is None or ranks == 1:
            return loss
        return torch.tensor(self._run.rank.sum_over_ranks([float(loss)])[0] / ranks)

    def _clip(self, optimizer: Optimizer) -> None:
        trainer, module = self._trainer, self._run.module
        name = "configure_gradient_clipping"
        if module.automatic_optimization and (trainer.gradient_clip_val or self._hooks.has(name)):
            self._hooks.within(
                name,
                module.configure_gradient_clipping,
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )

    def _as_dict(self, returned: Any) -> dict[str, Any]:
        if isinstance(returned, Tensor):
            return {"loss": returned}
        if returned is None or isinstance(returned, Mapping):
            return dict(returned or {})
        raise self._misuse("training_step must return a tensor, a dict or None")

    def _misuse(self, message: str) -> Exception:
        error: Exception = self._run.flavour.get("utilities.exceptions.MisconfigurationException")(
            message
        )
        return error
