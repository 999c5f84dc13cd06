"""A step whose micro-batches the ranks take in turn.

Batches wait until the step's last has come, and all of them then run. So no hook comes between two
of them, where it would find more or fewer done according to the number of ranks.
"""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from dshost.loading import Item
from dshost.loading.dealt import LEFT_OUT
from dshost.trainer.context import Context
from dshost.trainer.invariant.clipping import clip
from dshost.trainer.invariant.effects import Effects, Stage
from dshost.trainer.invariant.one_world import refusal, require_same_data
from dshost.trainer.invariant.purity import Purity, Withheld, refuse_what_cannot_be_shared
from dshost.trainer.loops.feed import Feed, size_of
from dshost.trainer.loops.hooks import Hooks
from dshost.trainer.loops.logged import Logged
from dshost.trainer.loops.optimization import Optimization
from dshost.trainer.patching import patched
from dshost.trainer.rank import gather
from dshost.trainer.state import generators
from dshost.trainer.state.weights import Weights


class _Waiting(NamedTuple):
    feed: Feed
    item: Item | None  # None if it is another rank's
    position: int  # in the epoch


class SharedStep(Optimization):
    def __init__(self, run: Context, hooks: Hooks, logged: Logged, weights: Weights) -> None:
        super().__init__(run, hooks, logged, weights)
        self._stage = Stage(run, hooks, logged)
        self._purity: Purity | None = None  # in a step that is watched
        self._steps = 0  # since the epoch or the run started
        self._waiting: list[_Waiting] = []
        self._samples = 0
        self._has_compared_data = False
        self._has_warned = False
        clipping = partial(clip, run, weights)
        self._clipping = partial(patched, run.trainer.precision_plugin, clip_gradients=clipping)

    def refresh(self) -> None:
        run = self._run
        refuse_what_cannot_be_shared(run, self._hooks)
        super().refresh()
        self._stage.refresh()
        self._has_compared_data, self._steps = False, 0
        count, ranks = self._trainer.accumulate_grad_batches, run.place.world_size
        if count < ranks and not self._has_warned:
            self._has_warned = True
            run.warn_once(
                f"only {count} of {ranks} ranks have work. Under --invariant the ranks share the "
                "batches of a step, whose number is accumulate_grad_batches"
            )

    def take(self, feed: Feed, item: Item, index: int) -> tuple[Any, int]:
        place = self._run.place
        if not self._has_compared_data:
            self._has_compared_data = True
            require_same_data(self._run, item.batches)
        slot = index % self._trainer.accumulate_grad_batches
        if slot == 0:
            self._waiting.clear()
        is_own = len(self._waiting) % place.world_size == place.rank
        if is_own and item.batches[0] is LEFT_OUT:
            raise refusal("a step that changes its size or its start within an epoch")
        self._waiting.append(_Waiting(feed, item if is_own else None, index))
        return Withheld(), 1

    def count_samples(self, own: int) -> int:
        samples, self._samples = self._samples, 0
        return samples

    def run(self, batch: Any, index: int, accumulates: bool, is_last: bool) -> Any:
        with self._clipping():
            super().run(batch, index, accumulates, is_last)
        return batch

    def _update(self, optimizer: Optimizer) -> None:
        """The fused kernels round otherwise, and only some ranks might be able to use them."""
        optimizer.step()

    def _forward_and_backward(
        self, batch: Any, index: int, accumulates: bool, is_last: bool
    ) -> dict[str, Any]:
        if accumulates:
            return {}
        waiting, self._waiting = self._waiting, []
        self._zero_gradients(waiting[0].position)
        ranks = self._run.place.world_size
        by_rank = gather(self._run_own(waiting), self._run.place)
        in_order = [by_rank[slot % ranks][slot // ranks] for slot in range(len(waiting))]

        others = self._gradients.others
        for effects in in_order:
            self._stage.apply(effects)
            for at, gradient in effects.gradients.items():
                total, term = others[at].grad, gradient.to(others[at].device)
                others[at].grad = term if total is None else total + term
        self._samples = sum(effects.samples for effects in in_order)
        losses = [effects.loss for effects in in_order if effects.loss is not None]
        self._gradients.reduce(losses if self._run.place.rank == 0 else [])
        return {"loss": torch.tensor(sum(losses) / len(losses))} if losses else {}

    def _run_own(self, waiting: list[_Waiting]) -> list[Effects]:
        """Collective. Every rank calls backward equally often."""
        run, place = self._run, self._run.place
        self._steps += 1
        # The first, second and fourth step and so on, which costs next to nothing.
        self._purity = Purity(run, self._weights) if self._steps.bit_count() == 1 else None
        # In stage 3 a rank without a batch must still help to gather the weights.
        needs_filler = self._gathers_weights() and len(waiting) % place.world_size != 0
        first = waiting[0]
        if self._purity or needs_filler:
            first = first._replace(item=gather(first.item, place)[0])
        if self._purity:
            self._rehearse(first, last=False)

        done = []
        for start in range(0, len(waiting), place.world_size):
            slot, last = start + place.rank, start + place.world_size >= len(waiting)
            if slot < len(waiting):
                done.append(self._run_batch(waiting[slot], last, keeps_buffers=slot == 0))
            elif needs_filler:
                self._rehearse(first, last)
            else:
                self._gradients.add(None, lambda _: None, last)
        return done

    def _gathers_weights(self) -> bool:
        is_split = any(weight.unit is not None for weight in self._weights.all)
        return is_split and self._run.place.world_size > 1

    def _rehearse(self, first: _Waiting, last: bool) -> None:
        """It adds zeros. As the step's own batch, it uses no parameter that the step would not."""
        with ExitStack() as hooks:
            with self._weights.units.unguarded():
                for each in (each for each in self._weights.trained if each.requires_grad):
                    hooks.enter_context(each.register_hook(torch.zeros_like))
            self._run_batch(first, last, keeps_buffers=False)

    def _run_batch(self, waiting: _Waiting, last: bool, keeps_buffers: bool) -> Effects:
        assert waiting.item is not None
        run, effects = self._run, Effects()
        count = self._trainer.accumulate_grad_batches
        with (
            generators.spared(),
            self._purity.watching() if self._purity else nullcontext(),
            self._stage.apart(effects, keeps_buffers),
        ):
            generators.reseed(run, "batch", waiting.position)
            batch = waiting.feed.batch_of(waiting.item)
            effects.samples = size_of(batch) or 1
            returned = None if batch is None else self._training_step(batch, waiting.position)
            loss = self._output_of(returned).get("loss")
            if loss is not None:
                loss = loss if count == 1 else loss / count
                self._hooks.call("on_before_backward", loss)
            elif self._gathers_weights():
                raise refusal(
                    "a training_step that returns None under sharding stage 3; use stage 2"
                )
            effects.loss = self._gradients.add(loss, run.module.backward, last, count)
        for at, parameter in enumerate(self._gradients.others):
            if parameter.requires_grad and parameter.grad is not None:
                effects.gradients[at], parameter.grad = parameter.grad.cpu(), None
        return effects
