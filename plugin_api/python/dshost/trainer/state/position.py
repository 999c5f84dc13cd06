"""Where one rank stands in its training: all that Lightning's own checkpoints leave out."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dshost.trainer.context import Context
from dshost.trainer.loops.training import Training
from dshost.trainer.state import generators
from dshost.trainer.state.attributes import Attributes
from dshost.trainer.state.description import Description
from dshost.trainer.state.weights import Weights

State = dict[str, Any]  # of tensors and plain values only


class Position:
    def __init__(self, run: Context, weights: Weights, training: Training) -> None:
        self._run = run
        self._weights = weights
        self._training = training
        self._attributes = Attributes(run)
        self._own_buffers: dict[str, Tensor] = {}
        self._first_flags: list[dict[str, bool]] = []

    def capture_what_validation_changes(self) -> State:
        training = self._training
        feed = training.validation.feed
        return {
            "generators": generators.capture(),
            "attributes": self._attributes.capture(),
            "logged": training.logged.state(training.logged.training),
            "validation data": feed and feed.batches.state_dict(),
            "validation batches": dict(
                self._run.trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader
            ),
        }

    def capture(self, before_validation: State | None = None) -> State:
        """Collective. With the state from `before_validation`, that validation is undone."""
        run, training = self._run, self._training
        validation = run.trainer.fit_loop.epoch_loop.val_loop
        state = before_validation or self.capture_what_validation_changes()
        return state | {
            "agenda": list(training.agenda),
            "epoch is open": training.epoch_is_open,
            "first epoch": training.first_epoch,
            "closing validation": training.validation.closing_state(),
            "data": training.feed and training.feed.batches.state_dict(),
            "data description": self.describe_data(),
            "epoch of the loaders": run.trainer.fit_loop._last_train_dl_reload_epoch,
            "epoch of the validation loaders": validation._last_val_dl_reload_epoch,
            "requires grad": {
                name: flag
                for name, flag in self._flags().items()
                if any(first.get(name) != flag for first in self._first_flags)
            },
            "gradients": self._pending_gradients(),
            "buffers": self._buffers_unlike_rank_0s(),
            "should stop": bool(run.trainer.should_stop),
            "loss scale": run.rank.loss_scale(),
            "seed": run.seed if run.is_invariant else None,
        }

    def describe_data(self) -> Description:
        feeds = {"training": self._training.feed, "validation": self._training.validation.feed}
        return {
            f"the {split} data's {key}": str(value)
            for split, feed in feeds.items()
            for key, value in (feed.batches.describe() if feed else {}).items()
        }

    def _pending_gradients(self) -> dict[str, Tensor]:
        """Under manual optimisation, a module may add up gradients over several batches."""
        module, shards = self._run.module, self._weights.shards
        if module.automatic_optimization:
            return {}
        if shards:
            shards.drop_zeroed()
        owners = (
            (name, shards.slice_of(each) if shards else each)
            for name, each in module.named_parameters()
        )
        return {name: each.grad.detach().clone() for name, each in owners if each.grad is not None}

    def _buffers_unlike_rank_0s(self) -> dict[str, Tensor]:
        """Ranks agree on their buffers at each reduction, but a hook may change them after it."""
        own = {}
        for weight in self._weights.all if self._run.place.world_size > 1 else ():
            if weight.is_buffer and weight.is_current() and weight.tensor.numel():
                live = weight.home[weight.attribute].detach()
                leaders = live.reshape(-1).clone().view(torch.uint8)
                dist.broadcast(leaders, 0)
                if not torch.equal(leaders, live.reshape(-1).contiguous().view(torch.uint8)):
                    own[weight.names[0]] = live.clone()
        return own

    def _flags(self) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in self._run.module.named_parameters()}

    def _note_baseline(self) -> None:
        """Only what training changes is restored, so a script may go on with other values."""
        self._attributes.note_baseline()
        self._first_flags.append(self._flags())

    def _restore_attributes(self, state: State) -> list[str]:
        rank = self._run.rank
        is_same_run = rank.resumes() and rank.setting("allow-changes") != "true"
        return self._attributes.restore(state["attributes"], with_constants=is_same_run)

    def start_afresh(self, checks_sanity: bool) -> None:
        self._note_baseline()
        if checks_sanity:
            self._training.check_sanity()
        self._training.start(is_resumed=False)
        self._note_baseline()

    def start_at(self, state: State) -> None:
        """Calls the hooks of a start, and then undoes whatever they have set to its first value."""
        trainer, training = self._run.trainer, self._training
        self._note_baseline()
        epochs = trainer.fit_loop.epoch_progress.current
        if trainer.reload_dataloaders_every_n_epochs:
            # The loaders are made as they were in the epoch that made them.
            self._restore_attributes(state)
            present, epochs.completed = epochs.completed, state["epoch of the loaders"]
            trainer.fit_loop._combined_loader = None
            trainer.fit_loop.setup_data()
            epochs.completed = present
        training.start(is_resumed=True)
        self._note_baseline()

    def restore(self, state: State, same_data: bool) -> None:
        run, training = self._run, self._training
        trainer = run.trainer
        run.seed = run.seed if state["seed"] is None else state["seed"]
        training.agenda = list(state["agenda"])
        training.epoch_is_open, training.first_epoch = state["epoch is open"], state["first epoch"]
        validation = trainer.fit_loop.epoch_loop.val_loop
        validation._seen_batches_per_dataloader.update(state["validation batches"])
        trainer.fit_loop._last_train_dl_reload_epoch = state["epoch of the loaders"]
        validation._last_val_dl_reload_epoch = state["epoch of the validation loaders"]
        for name in self._restore_attributes(state):
            run.warn_once(
                f"this run may not match an unbroken one, since {name} had changed in a way "
                "that dshost cannot save. Save it in on_save_checkpoint"
            )
            run.rank.note_inexact(f"the attribute {name}")
        training.logged.load_state(training.logged.training, state["logged"])
        self._restore_parameters(state)
        self._own_buffers = state["buffers"]
        run.rank.set_loss_scale(*state["loss scale"])

        for feed, saved in (
            (training.feed, state["data"]),
            (training.validation.feed, state["validation data"]),
        ):
            if feed and saved and same_data:
                feed.batches.load_state_dict(saved)
        if training.epoch_is_open and training.feed:
            training.feed.set_epoch(trainer.fit_loop.epoch_progress.current.processed)
            training.enter_epoch()
        generators.restore(state["generators"])
        if state["closing validation"]:
            trainer.validating = True
            training.validation.close_from(state["closing validation"])
            trainer.training = True
        training.catch_up()

    def _restore_parameters(self, state: State) -> None:
        shards = self._weights.shards
        for name, parameter in self._run.module.named_parameters():
            parameter.requires_grad = state["requires grad"].get(name, parameter.requires_grad)
            owner = shards.slice_of(parameter) if shards else parameter
            gradient = state["gradients"].get(name)
            if gradient is None or gradient.shape != owner.shape:
                continue
            if shards and owner is not parameter:
                shards.set_gradient(parameter, gradient.to(owner.device))
            else:
                parameter.grad = gradient.to(owner.device)

    def restore_own_buffers(self) -> None:
        """Once the weights, which are rank 0's, have been read."""
        for name, values in self._own_buffers.items():
            self._run.module.get_buffer(name).detach().copy_(values)
        self._own_buffers = {}
