"""The steps and epochs of `fit`. The core calls for each, and is told what is due after it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from dshost.trainer.context import Context
from dshost.trainer.invariant.shared_step import SharedStep
from dshost.trainer.loops.evaluation import Evaluation
from dshost.trainer.loops.feed import Feed
from dshost.trainer.loops.hooks import Hooks
from dshost.trainer.loops.logged import Logged
from dshost.trainer.loops.optimization import Optimization
from dshost.trainer.patching import patched
from dshost.trainer.rank import Due, Outcome, gather
from dshost.trainer.state import generators
from dshost.trainer.state.weights import Weights

Undoing = Callable[[], AbstractContextManager[None]]


class _Fetcher:
    """Lightning's set-up of the training loaders ends by making one of these and starting it."""

    def __init__(self, start: Callable[[Any], None]) -> None:
        self.setup = start

    def __iter__(self) -> Any:
        return iter(())

    def teardown(self) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer has none."""
        return type(None), ()


class Training:
    def __init__(self, run: Context, hooks: Hooks, logged: Logged, weights: Weights) -> None:
        self._run = run
        self._hooks = hooks
        self.logged = logged
        self._trainer = run.trainer
        # Lightning's loops do not run, but they keep the counts, where callbacks look for them.
        self._epochs = run.trainer.fit_loop
        self._batches = self._epochs.epoch_loop
        kind = SharedStep if run.is_invariant else Optimization
        self.optimization: Optimization = kind(run, hooks, logged, weights)
        self.validation = Evaluation(run, hooks, logged, self._batches.val_loop)
        self.feed: Feed | None = None

        # The stages that are left of the last batch or epoch. A callback may write a checkpoint
        # within any of them, and a resume then goes on with the rest.
        self.agenda: list[str] = []
        self.epoch_is_open = False
        self.is_between_steps = True
        self.first_epoch = 0  # its loaders were started by their set-up
        self._has_started = False
        self._validates_this_epoch = False
        self._ranks_may_end_apart = False

        fetcher = _Fetcher(self._open_feed)
        module = run.flavour.module("loops.fit_loop")
        run.cleanup.enter_context(patched(module, _select_data_fetcher=lambda *_: fetcher))
        run.cleanup.callback(self._close_feed)

    def _close_feed(self) -> None:
        if self.feed is not None:
            self.feed.batches.close()

    def _open_feed(self, combined: Any) -> None:
        self._close_feed()
        # A CombinedLoader has a length only with an iterator. This one is never started.
        modes = self._run.flavour.get("utilities.combined_loader._SUPPORTED_MODES")
        combined._iterator = modes[combined._mode]["iterator"](combined.flattened, combined.limits)
        self.feed = Feed(self._run, combined, combined.limits, trains=True)
        generators.reseed(self._run, "order")
        self.feed.batches.begin_epoch()

    def check_sanity(self) -> None:
        trainer = self._trainer
        if not trainer.enable_validation or trainer.num_sanity_val_steps == 0:
            return
        with generators.spared():
            trainer.sanity_checking = True
            self._hooks.call("on_sanity_check_start")
            self.validation.run(lambda _: True)
            self._hooks.call("on_sanity_check_end")
            trainer._logger_connector.reset_metrics()
            self._batches.val_loop.batch_progress.reset()
            trainer.training = True

    def start(self, is_resumed: bool) -> None:
        """A run that resumes at its limit still has its last hooks to call."""
        trainer = self._trainer
        self._epochs.setup_data()
        if self.feed is None or self._epochs.max_batches == 0:
            return
        if self._is_at_its_limit() and not is_resumed:
            return
        self._has_started = True
        torch.set_grad_enabled(True)
        if self._batches._should_check_val_epoch() or (is_resumed and trainer.enable_validation):
            trainer.validating = True
            self.validation.prepare()
            trainer.training = True
        self._epochs._warn_if_modules_in_eval_mode()
        self._hooks.call("on_train_start")
        if trainer._detect_anomaly:
            self._run.cleanup.enter_context(torch.autograd.set_detect_anomaly(True))

    def course(self) -> tuple[int, int, int, int, int]:
        """The steps, epochs and steps of this epoch done; the steps in an epoch and in the run."""
        trainer, batches = self._trainer, self._batches
        group = trainer.accumulate_grad_batches
        done = batches._batches_that_stepped + ("after_batch" in self.agenda)
        in_epoch = (
            math.ceil(batches.batch_progress.current.ready / group) if self.epoch_is_open else 0
        )
        count = trainer.num_training_batches
        per_epoch = 0 if math.isinf(count) else math.ceil(count / group)
        limits = []
        if per_epoch and trainer.max_epochs != -1:
            limits.append(
                done - in_epoch + per_epoch * (trainer.max_epochs - trainer.current_epoch)
            )
        if trainer.max_steps != -1 and self._run.module.automatic_optimization:
            limits.append(done + trainer.max_steps - trainer.global_step)
        return done, trainer.current_epoch, in_epoch, per_epoch, min(min(limits, default=0), 2**62)

    def due(self) -> int:
        due = 0
        if self.agenda:
            due |= Due.VALIDATION if self.agenda[0] == "validate" else Due.EPOCH_END
        if not self._has_started or self._is_at_its_limit():
            due |= Due.FINISH
        return due

    def _is_at_its_limit(self) -> bool:
        trainer, epochs = self._trainer, self._epochs
        is_ending = self.epoch_is_open and self._batches.batch_progress.is_last_batch
        return bool(
            -1 < self._batches.max_steps <= self._batches.global_step
            or -1 < epochs.max_epochs <= epochs.epoch_progress.current.processed + is_ending
            or (trainer.should_stop and epochs._can_stop_early)
        )

    def step(self) -> Outcome:
        """The batches of one update."""
        if not self.epoch_is_open:
            self._open_epoch()
        samples = 0
        while True:
            samples += self._run_batch()
            self.catch_up()
            if self.is_between_steps or self._is_at_its_limit():
                break
            # The core validates only between steps.
            if self.agenda:
                self._validate(lambda _: True, nullcontext)
        self.is_between_steps = True
        return self.due(), self.optimization.count_samples(samples), self.optimization.rate

    def _open_epoch(self) -> None:
        trainer, epochs, batches = self._trainer, self._epochs, self._batches
        self.is_between_steps = False
        generators.reseed(self._run, "epoch's start")
        epochs.setup_data()
        assert self.feed
        self._hooks.refresh()
        self.feed.set_epoch(epochs.epoch_progress.current.processed)
        epochs.epoch_progress.increment_ready()
        self._hooks.call("on_train_epoch_start")
        epochs.epoch_progress.increment_started()
        for progress in (
            batches.batch_progress,
            batches.scheduler_progress,
            batches.automatic_optimization.optim_progress,
        ):
            progress.reset_on_run()
        batches.val_loop.batch_progress.total.reset()
        if trainer.current_epoch > self.first_epoch:
            generators.reseed(self._run, "order")
            self.feed.batches.begin_epoch()
        self.epoch_is_open = True
        self.enter_epoch()

    def enter_epoch(self) -> None:
        """Collective. Looks up what holds for a whole epoch."""
        assert self.feed
        self._validates_this_epoch = self._batches._should_check_val_epoch()
        self.optimization.refresh()
        count = self._trainer.num_training_batches
        is_sure = self.feed.batches.has_sure_length() and not math.isinf(count)
        ranks = self._run.place.world_size
        total = self._run.rank.sum_over_ranks([count if is_sure else 0.0])[0]
        self._ranks_may_end_apart = ranks > 1 and self._run.on_any_rank(
            not is_sure or total != count * ranks
        )
        if self._ranks_may_end_apart and self._trainer.val_check_batch is not None:
            self._trainer.val_check_batch = min(
                gather(self._trainer.val_check_batch, self._run.place)
            )

    def _run_batch(self) -> int:
        """Returns its samples."""
        run, hooks, batches, feed = self._run, self._hooks, self._batches, self.feed
        assert feed
        progress = batches.batch_progress
        self.is_between_steps = False
        generators.reseed(run, "around a batch", progress.current.ready)
        run.rank.enter("data")
        item = feed.batches.next()
        is_last = (
            item is None or item.is_last or progress.current.ready + 1 >= self._epochs.max_batches
        )
        is_missing = item is None
        if self._ranks_may_end_apart:
            missing, last = run.rank.sum_over_ranks([float(is_missing), float(is_last)])
            is_missing, is_last = missing > 0, last > 0
        if item is None or is_missing:
            return self._cut_epoch_short()
        for doubt in feed.batches.doubts:
            run.rank.warn(f"this run will not match an unbroken one bit for bit. {doubt}")
            run.rank.note_inexact("the data loader")
        feed.batches.doubts.clear()

        progress.is_last_batch = is_last
        index = progress.current.ready
        batch, size = self.optimization.take(feed, item, index)
        self.logged.scope.batch_size = size
        progress.increment_ready()
        accumulates = not is_last and (index + 1) % self._trainer.accumulate_grad_batches != 0
        run.rank.enter("forward")
        if batch is not None and hooks.call("on_train_batch_start", batch, index) == -1:
            progress.is_last_batch = True
            progress.increment_processed()
            self._step_schedulers(accumulates=False, is_last=True)
            return self._cut_epoch_short()
        progress.increment_started()
        output = self.optimization.run(batch, index, accumulates, is_last)
        progress.increment_processed()
        self._step_schedulers(accumulates, is_last)

        # Checkpoints come after the module's hook, or they would lack what that does to the model.
        hooks.call("on_train_batch_end", output, batch, index, who="not savers")
        self.logged.read_batch(self.optimization.last_loss)
        self.agenda = ["close_batch"]
        self.is_between_steps = not accumulates
        hooks.call("on_train_batch_end", output, batch, index, who="savers")
        return size

    def _cut_epoch_short(self) -> int:
        self.agenda = ["end_epoch"]
        self.is_between_steps = True
        return 0

    def _step_schedulers(self, accumulates: bool, is_last: bool) -> None:
        if self._trainer.lr_scheduler_configs and not accumulates:
            self._batches.update_lr_schedulers("step", update_plateau_schedulers=False)
            if is_last:
                self._batches.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def catch_up(self) -> None:
        """Works through the agenda up to the next stage that the core must start."""
        while self.agenda and self.agenda[0] not in ("validate", "end_epoch"):
            getattr(self, f"_{self.agenda.pop(0)}")()

    def _close_batch(self) -> None:
        trainer = self._trainer
        self._batches.batch_progress.increment_completed()
        connector = trainer._logger_connector
        every = trainer.log_every_n_steps
        is_due = every and (
            (self._batches._batches_that_stepped + 1) % every == 0 or trainer.should_stop
        )
        if self.is_between_steps and (is_due or trainer.fast_dev_run):
            connector.log_metrics(self.logged.scope.step_values)
        self.agenda = ["validate", "after_batch"] if self._is_validation_due() else ["after_batch"]

    def _is_validation_due(self) -> bool:
        trainer = self._trainer
        if not self._validates_this_epoch:
            return False
        is_due = self._batches._should_check_val_fx(None)
        # Each rank has a clock of its own.
        return bool(
            self._run.on_any_rank(is_due)
            if getattr(trainer, "_val_check_time_interval", None)
            else is_due
        )

    def _after_batch(self) -> None:
        trainer, batches = self._trainer, self._batches
        if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
            batches.update_lr_schedulers("step", update_plateau_schedulers=True)
        batches._batches_that_stepped += self.is_between_steps
        if trainer.should_stop:
            batches._save_loggers_on_train_batch_end()
        if batches.batch_progress.is_last_batch:
            self.agenda = ["end_epoch"]

    def validate(self, undoing: Undoing) -> Outcome:
        """A stop within it leaves it due, and `undoing` has the checkpoint saved as from before."""
        may_stop = self.validation.can_be_undone()
        self._validate(lambda has_more: self._run.rank.go_on(has_more, may_stop), undoing)
        return self.due(), 0, 0.0

    def _validate(self, go_on: Callable[[bool], bool], undoing: Undoing) -> None:
        trainer = self._trainer
        was_due = self.agenda[:1] == ["validate"]  # or else a plugin has asked for it
        if not trainer.enable_validation:
            return
        del self.agenda[:was_due]
        trainer.validating = True
        if self.is_between_steps:
            self._hooks.within(
                "on_validation_model_zero_grad", self._run.module.on_validation_model_zero_grad
            )
        with undoing():
            self.validation.run(go_on)
        trainer.training = True
        if self.validation.has_finished:
            self.catch_up()
        elif was_due:
            self.agenda.insert(0, "validate")

    def end_epoch(self) -> Outcome:
        """A plugin may ask for this before the last batch."""
        if self.epoch_is_open:
            if not self.agenda:
                self._batches.batch_progress.is_last_batch = True
                self._batches.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            self._end_epoch()
        return self.due(), 0, 0.0

    def _end_epoch(self) -> None:
        self.epoch_is_open = False
        self.agenda = ["close_epoch"]
        generators.reseed(self._run, "epoch's end")
        self._epochs.epoch_progress.increment_processed()
        self.logged.settle_epoch()
        if self._hooks.has("on_train_epoch_end", "not watchers"):
            self._hooks.call("on_train_epoch_end", who="not watchers")
            self.logged.settle_epoch()
        self._hooks.call("on_train_epoch_end", who="watchers")
        self.catch_up()

    def _close_epoch(self) -> None:
        batches = self._batches
        values = self.logged.settle_epoch()
        if batches._num_ready_batches_reached():
            batches.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        # Loggers get them at the epoch's last step.
        with patched(batches, _batches_that_stepped=batches._batches_that_stepped - 1):
            self.logged.report_epoch(values)
        self.logged.reset_epoch()
        self._epochs.epoch_progress.increment_completed()

    def finish(self) -> None:
        if not self._has_started:
            return
        if self.epoch_is_open:
            self._end_epoch()
        self._hooks.call("on_train_end")
