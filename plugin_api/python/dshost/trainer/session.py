"""One run of one Trainer, in the pieces that the core asks for. See dshost/routine.h."""

import json
from contextlib import ExitStack, nullcontext

from dshost.errors import RunError, UsageError
from dshost.trainer import settings as options
from dshost.trainer.context import Context
from dshost.trainer.invariant.one_world import hide_other_ranks
from dshost.trainer.loops.evaluation import Evaluation
from dshost.trainer.loops.hooks import Hooks
from dshost.trainer.loops.logged import Logged
from dshost.trainer.loops.prediction import Prediction
from dshost.trainer.loops.training import Training
from dshost.trainer.origin import Origin
from dshost.trainer.patching import patched
from dshost.trainer.rank import Outcome, Rank, gather, place_of
from dshost.trainer.state import exactness, generators
from dshost.trainer.state.checkpoints import Checkpoints
from dshost.trainer.state.weights import Weights


class Session:
    def __init__(self, rank: Rank, origin: Origin) -> None:
        self._rank = rank
        self._origin = origin
        self._cleanup = ExitStack()
        self._run: Context | None = None
        self._training: Training | None = None

    def set_up(self) -> None:
        rank = self._rank
        settings = json.loads(rank.settings_json())
        options.refuse_core_settings(settings)
        self._making_optimizers = self._cleanup.enter_context(ExitStack())
        self._making_optimizers.enter_context(options.learning_rate(settings["optim.lr"]))
        order = self._order = self._origin.prepare(rank, settings)
        trainer, flavour = order.trainer, order.flavour
        module = trainer.lightning_module
        run = self._run = Context(
            rank, place_of(rank), settings, flavour, trainer, module, self._cleanup
        )
        self._hooks = Hooks(run)
        self._logged = Logged(run)
        self._weights = Weights(run, order.unit_classes)
        self._adapt_lightning(run)

        calls = flavour.module("trainer.call")
        trainer._callback_connector._attach_model_callbacks()
        trainer._callback_connector._attach_model_logging_functions()
        flavour.get("trainer.configuration_validator._verify_loop_configurations")(trainer)
        self._hooks.refuse_what_cannot_run()
        if run.place.command == "fit":
            self._training = Training(run, self._hooks, self._logged, self._weights)
        self._checkpoints = Checkpoints(run, self._hooks, self._weights, self._training)
        trainer._Trainer__setup_profiler()
        trainer._data_connector.prepare_data()
        generators.reseed(run, "set-up")
        calls._call_setup_hook(trainer)
        calls._call_configure_model(trainer)
        if order.checkpoint is not None:
            self._checkpoints.begin_from_file(order.checkpoint, order.loading)
        trainer._logger_connector.reset_metrics()

    def _adapt_lightning(self, run: Context) -> None:
        trainer, strategy = run.trainer, run.trainer.strategy
        if run.place.command == "fit":
            trainer.fit_loop.min_epochs, trainer.fit_loop.max_epochs = run.flavour.get(
                "loops.utilities._parse_loop_limits"
            )(trainer.min_steps, trainer.max_steps, trainer.min_epochs, trainer.max_epochs, trainer)
        run.flavour.get("utilities.parsing.clean_namespace")(run.module.hparams)
        # The core keeps the loss scale, so that it is the same on all ranks and in checkpoints.
        if getattr(trainer.precision_plugin, "scaler", None) is not None:
            run.cleanup.enter_context(patched(trainer.precision_plugin, scaler=None))
        # Code that takes trainer.model for a DistributedDataParallel calls this to save traffic.
        if run.place.world_size > 1 and not hasattr(run.module, "no_sync"):
            run.cleanup.enter_context(patched(run.module, no_sync=nullcontext))
        if run.is_invariant:
            run.seed = gather(generators.first_seed(), run.place)[0]
            hide_other_ranks(run)
        if size := run.settings["batch-size"]:
            resize = lambda loader: options.with_batch_size(loader, size)  # noqa: E731
            run.cleanup.enter_context(patched(strategy, process_dataloader=resize))

    def build(self) -> None:
        assert self._run
        strategy = self._run.trainer.strategy
        strategy.accelerator.setup(self._run.trainer)
        if self._training and getattr(strategy, "_layer_sync", None):
            strategy._layer_sync.apply(self._run.module)
        strategy.precision_plugin.convert_module(self._run.module)
        self._weights.declare()

    def load(self) -> None:
        self._weights.take_back()
        self._checkpoints.load()

    def start(self) -> Outcome:
        run, training = self._run, self._training
        assert run
        trainer = run.trainer
        self._weights.take_back()
        if training:
            trainer.strategy.setup_optimizers(trainer)
            options.insist_on_learning_rate(run.settings["optim.lr"], trainer.optimizers)
        self._making_optimizers.close()
        trainer.strategy.setup_precision_plugin()
        if training:
            self._checkpoints.describe_optimizers()
            self._hooks.call("on_fit_start")
        if getattr(trainer, "enable_autolog_hparams", True):
            run.flavour.get("loggers.utilities._log_hyperparams")(trainer)
        self._checkpoints.restore_training_state()
        run.module.zero_grad()
        self._hooks.refresh()

        if training is None:
            self._evaluation: Evaluation | Prediction = (
                Prediction(run)
                if run.place.command == "predict"
                else Evaluation(
                    run, self._hooks, self._logged, getattr(trainer, f"{run.place.command}_loop")
                )
            )
            return 0, 0, 0.0
        self._evaluation = training.validation
        self._checkpoints.start_training()
        return training.due(), 0, 0.0

    def course(self) -> tuple[int, int, int, int, int]:
        return self._training.course() if self._training else (0, 0, 0, 0, 0)

    def begin(self) -> None:
        assert self._run
        self._checkpoints.begin()
        if self._training:
            self._cleanup.enter_context(exactness.noting_inexact_operations(self._run))
            exactness.note_recurrent_dropout(self._run)

    def train(self) -> Outcome:
        assert self._training
        return self._training.step()

    def count_batches(self) -> int:
        return self._evaluation.count_batches()

    def evaluate(self) -> Outcome:
        if self._training:
            return self._training.validate(self._checkpoints.sparing_validation)
        result = self._evaluation.run()
        if self._evaluation.has_finished:
            self._origin.conclude(self._rank, result)
        assert self._run
        if self._run.is_invariant:
            return 0, self._evaluation.samples, 0.0
        return 0, round(self._rank.sum_over_ranks([self._evaluation.samples])[0]), 0.0

    def end_epoch(self) -> Outcome:
        assert self._training
        return self._training.end_epoch()

    def finish(self) -> None:
        assert self._training
        self._training.finish()

    def save(self) -> None:
        self._checkpoints.save()

    def publish(self) -> None:
        self._weights.copy_to_core()

    def end(self, has_finished: bool) -> None:
        run = self._run
        assert run
        trainer = run.trainer
        if self._training and has_finished:
            self._checkpoints.write_what_the_result_lacks()
        if self._origin.is_guest or self._hooks.has("on_fit_end") or self._hooks.has("teardown"):
            self._weights.make_whole()
        self._cleanup.close()
        if self._weights.are_whole:
            trainer._teardown()
        if self._training and has_finished:
            self._hooks.call("on_fit_end")
        # A Trainer that is stopped raises, and Lightning tells its callbacks and loggers of that.
        if has_finished or not self._origin.is_guest:
            run.flavour.get("trainer.call._call_teardown_hook")(trainer)
            trainer.state.status = run.flavour.get("trainer.states.TrainerStatus").FINISHED
            trainer.state.stage = None
        self._origin.leave()

    def fail(self, message: str) -> None:
        error = self._origin.error or RunError(message)
        try:
            self._cleanup.close()
            if self._run:
                self._weights.abandon()
            if self._run and not self._origin.is_guest and not isinstance(error, UsageError):
                self._run.flavour.get("trainer.call._interrupt")(self._run.trainer, error)
        finally:
            self._origin.leave()
