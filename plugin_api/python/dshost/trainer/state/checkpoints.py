"""Saves and restores a run: in dshost's checkpoints, and within Lightning's own files."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dshost.errors import UsageError
from dshost.trainer.context import Context
from dshost.trainer.loops.hooks import Hooks
from dshost.trainer.loops.training import Training
from dshost.trainer.patching import patched
from dshost.trainer.rank import Due, gather
from dshost.trainer.restarts import is_restart
from dshost.trainer.state import description, generators, optimizer_state, packing
from dshost.trainer.state.position import Position, State
from dshost.trainer.state.weights import Weights

_OWN_KEY = "dshost"  # in a checkpoint of Lightning's
_PATHS = ("dirpath", "best_model_path", "kth_best_model_path", "last_model_path")


def _paths_and_times(run: Context, checkpoint: dict[str, Any]) -> list[Any]:
    """Those that Lightning's own callbacks have put into a checkpoint."""
    found = []
    for callback in run.trainer.callbacks:
        state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        if isinstance(callback, run.flavour.get("callbacks.ModelCheckpoint")):
            found += [*map(state.get, _PATHS), *state.get("best_k_models", ())]
        elif isinstance(callback, run.flavour.get("callbacks.Timer")):
            found.append(state.get("time_elapsed"))
    return [part for part in found if part]


class Checkpoints:
    def __init__(
        self, run: Context, hooks: Hooks, weights: Weights, training: Training | None
    ) -> None:
        self._run = run
        self._hooks = hooks
        self._weights = weights
        self._training = training
        self._position = Position(run, weights, training) if training else None
        self._connector = run.trainer._checkpoint_connector
        self._dump = self._connector.dump_checkpoint
        self._model: description.Description = {}
        self._saved: dict[str, Any] | None = None  # dshost's part of the checkpoint that is loaded
        self._state: State | None = None  # this rank's part of that
        self._has_loops = False
        self._first_file: str | None = None  # the ckpt_path that the run began from
        self._rest: dict[str, Any] = {}  # of the state_dict, beside the weights that the core reads
        self._before_validation: State | None = None
        # Their folder would be a new one at each start, and their best scores would be forgotten.
        self._homeless = [
            each
            for each in run.trainer.checkpoint_callbacks
            if getattr(each, "dirpath", "") is None
        ]
        run.cleanup.enter_context(
            patched(self._connector, dump_checkpoint=self._dump_for_lightning)
        )

    def describe_optimizers(self) -> None:
        self._model = description.describe_model(self._run)

    def _dump_for_lightning(self, weights_only: bool | None = None) -> dict[str, Any]:
        """Collective. Lightning reads it as any other, and dshost resumes from it exactly."""
        weights, strategy = self._weights, self._run.trainer.strategy
        replacements: dict[str, Any] = {}
        if not weights.are_whole and weights.all:
            replacements["lightning_module_state_dict"] = lambda: weights.state_dict(gathers=True)
        if weights.shards:
            replacements["optimizer_state"] = weights.shards.whole_state
        with patched(strategy, **replacements):
            checkpoint: dict[str, Any] = self._dump(weights_only)
        if self._position and not weights_only and self._is_at_a_boundary():
            own = self._position.capture()
            states = [own] if self._run.is_invariant else gather(own, self._run.place)
            checkpoint[_OWN_KEY] = {
                "ranks": states,
                "groups": optimizer_state.names_in_groups(self._run),
            }
        return checkpoint

    def _is_at_a_boundary(self) -> bool:
        training = self._training
        if training is None or training.feed is None or not training.is_between_steps:
            return False
        return bool(self._run.trainer.training or training.validation.closing_state())

    def begin_from_file(self, path: Any, loading: dict[str, Any]) -> None:
        """A checkpoint of Lightning's, before the weights are placed."""
        self._first_file = str(path)
        if self._run.rank.resumes():
            return
        self._connector._restore_modules_and_callbacks(path, **loading)
        saved = self._connector._loaded_checkpoint.get(_OWN_KEY)
        place = self._run.place
        rank, ranks = (0, 1) if self._run.is_invariant else (place.rank, place.world_size)
        if saved and self._training and len(saved["ranks"]) == ranks:
            self._saved, self._state = saved, saved["ranks"][rank]
            self._rest = copy.deepcopy(self._run.module.state_dict())

    @contextmanager
    def sparing_validation(self) -> Iterator[None]:
        assert self._position and self._training
        self._training.validation.prepare()
        before = self._position.capture_what_validation_changes()
        yield
        self._before_validation = None if self._training.validation.has_finished else before

    def save(self) -> None:
        run, weights = self._run, self._weights
        assert self._position
        numbers = {id(optimizer): i for i, optimizer in enumerate(run.trainer.optimizers)}
        state_dict = weights.state_dict(gathers=False)
        # The core saves these itself. Holding them keeps their ids from being used again.
        known = {
            name: state_dict[name]
            for each in weights.all
            if each.is_current()
            for name in each.names
            if name in state_dict
        }
        with (
            generators.spared(),
            # Under Lightning, this call of the hook would not have happened.
            optimizer_state.spared(run, weights)
            if self._hooks.has("on_save_checkpoint", "not savers")
            else nullcontext(),
            patched(
                run.trainer.strategy,
                lightning_module_state_dict=lambda: state_dict,
                optimizer_state=lambda each: optimizer_state.put(
                    run, weights, each, f"optimizer.{numbers[id(each)]}"
                ),
            ),
        ):
            checkpoint = self._dump(False)
        # The code gives these again, and they may hold whole modules.
        for key in [
            key
            for key in checkpoint
            if isinstance(key, str) and key.endswith(("hyper_parameters", "hparams_type"))
        ]:
            del checkpoint[key]
        checkpoint["lr_schedulers"] = packing.without_functions(checkpoint.get("lr_schedulers", []))
        state = self._position.capture(self._before_validation)
        if run.place.rank != 0:
            if not run.is_invariant:
                packing.put(run.rank, True, "position", state, {})
            return
        own = {
            "model": self._model,
            "groups": optimizer_state.names_in_groups(run),
            "position": state,
            "first file": self._first_file,
        }
        names = {id(tensor): name for name, tensor in known.items()}
        incidental = _paths_and_times(run, checkpoint)
        packing.put(run.rank, False, "checkpoint", checkpoint | {_OWN_KEY: own}, names, incidental)

    def load(self) -> None:
        """A checkpoint of dshost's, whose weights the core has read."""
        run, weights, device = self._run, self._weights, self._run.place.device
        weights.copy_from_core()
        live = weights.state_dict(gathers=False)
        checkpoint = packing.get(run.rank, False, "checkpoint", device, live.get)
        if checkpoint is None:
            return
        self._saved = checkpoint.pop(_OWN_KEY)
        assert self._saved
        if self._training:
            self._refuse_another_file(self._saved["first file"])
            self._state = (
                packing.get(run.rank, True, "position", device, live.get) or self._saved["position"]
            )
            states = checkpoint["optimizer_states"]
            checkpoint["optimizer_states"] = [
                optimizer_state.get(run, weights, each) for each in states
            ]
            for callback in self._homeless:
                callback.dirpath = (
                    checkpoint["callbacks"]
                    .get(callback.state_key, {})
                    .get("dirpath", callback.dirpath)
                )
        checkpoint.setdefault("hyper_parameters", dict(run.module.hparams))

        def load_the_rest(checkpoint: dict[str, Any], strict: bool) -> None:
            self._rest = {k: v for k, v in checkpoint["state_dict"].items() if v is not live.get(k)}
            self._load_the_rest()

        self._connector._loaded_checkpoint = checkpoint
        with patched(run.trainer.strategy, load_model_state_dict=load_the_rest):
            self._connector.restore_model()
        self._connector.restore_datamodule()
        self._connector.restore_callbacks()

    def _refuse_another_file(self, first: str | None) -> None:
        """Scripts name their latest file in order to resume, which the run does anyway."""
        given, self._first_file = self._first_file, first
        if given in (None, first) or Path(given or "").name.startswith("last") or is_restart():
            return
        raise UsageError(
            f"ckpt_path={given!r} would be ignored, since the run directory holds a run to resume. "
            "Use another directory, or pass --resume never to set that run aside"
        )

    def _load_the_rest(self) -> None:
        module = self._run.module
        buffers = {
            f"{path}.{name}".lstrip("."): (part, name)
            for path, part in module.named_modules()
            for name in part._buffers
        }
        for key in self._rest.keys() & buffers.keys():
            part, name = buffers[key]
            # It may have grown, or have begun as None.
            if getattr(part._buffers[name], "shape", None) != self._rest[key].shape:
                part._buffers[name] = self._rest[key].clone()
        absent = {
            name for each in self._weights.all if each.unit is not None for name in each.names
        }
        if present := {key: value for key, value in self._rest.items() if key not in absent}:
            with self._weights.units.unguarded():
                module.load_state_dict(present, strict=False)

    def restore_training_state(self) -> None:
        """The optimizers, the schedulers and Lightning's counts."""
        run, shards = self._run, self._weights.shards
        self._has_loops = "loops" in self._connector._loaded_checkpoint
        resumes = self._training is not None and run.rank.resumes()
        before = self._saved["model"] if self._saved and resumes else {}
        if is_restart():
            before.pop(description.SEED, None)  # a script may draw a new one at each start
        description.refuse_changes(run, description.changes_between(before, self._model))
        if self._saved and self._training:
            optimizer_state.add_missing_groups(run, self._saved["groups"])

        def load_slices(checkpoint: dict[str, Any]) -> None:
            for optimizer, state in zip(
                run.trainer.optimizers, checkpoint["optimizer_states"], strict=False
            ):
                with shards.in_place_of_weights(optimizer) if shards else nullcontext():
                    optimizer.load_state_dict(state)

        loaders = {"load_optimizer_state_dict": load_slices} if resumes else {}
        with (
            patched(run.trainer.strategy, **loaders),
            description.keeping_new_rules(run.trainer, before, self._model),
        ):
            if self._training or not run.rank.resumes():
                self._connector.restore_training_state()
        self._connector.resume_end()
        if shards:
            for optimizer in run.trainer.optimizers:
                shards.adopt(optimizer)
        step, limit = run.trainer.global_step, run.trainer.max_steps
        if resumes and -1 < limit <= step - len(run.trainer.optimizers):
            raise UsageError(f"the run is at step {step}, past its limit of {limit}")

    def start_training(self) -> None:
        run, position, state = self._run, self._position, self._state
        assert position and self._training
        if state is None:
            position.start_afresh(checks_sanity=not self._has_loops)
            if self._has_loops:
                self._go_on_by_lightnings_counts(self._training)
            return

        position.start_at(state)
        changes = description.changes_between(state["data description"], position.describe_data())
        same_ranks = (
            self._saved is not None
            and self._saved.get("model", self._model)["ranks"] == self._model["ranks"]
        )
        if run.rank.resumes() and same_ranks:
            description.refuse_changes(run, changes)
        self._load_the_rest()
        self._rest = {}
        # An early stop holds, unless the user has named a checkpoint to go on from.
        run.trainer.should_stop = (
            state["should stop"] and run.rank.resumes() and run.rank.setting("resume") == "auto"
        )
        position.restore(state, same_data=not (changes and same_ranks))
        if run.rank.resumes() and self._training.due() == Due.FINISH:
            run.rank.info(f"the run has already finished, at step {run.trainer.global_step}")

    def _go_on_by_lightnings_counts(self, training: Training) -> None:
        """For a file without dshost's part. An unfinished epoch gets the batches that it lacks."""
        trainer = self._run.trainer
        epochs, batches = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop
        progress = batches.batch_progress
        is_begun = epochs.current.ready > epochs.current.processed
        is_unfinished = (
            is_begun
            and not progress.is_last_batch
            and progress.current.processed < trainer.num_training_batches
        )
        for counts in (epochs.total, epochs.current):
            counts.started = counts.ready
            counts.processed = counts.completed = counts.ready - is_unfinished
        for counts in (progress.total, progress.current):
            counts.ready = counts.started = counts.completed = counts.processed
        if self._run.module.automatic_optimization:
            batches._batches_that_stepped = trainer.global_step
        training.first_epoch, training.epoch_is_open = trainer.current_epoch, is_unfinished
        if is_unfinished and training.feed:
            training.feed.set_epoch(trainer.current_epoch)
            training.enter_epoch()
            self._run.warn_once(
                "this checkpoint does not record the position in the data, so the rest of its "
                "epoch takes samples from the start of a new order"
            )

    def begin(self) -> None:
        """The core may have read weights since the hooks of the start."""
        if self._run.rank.resumes():
            self._weights.copy_from_core()
        if self._position:
            self._position.restore_own_buffers()

    def write_what_the_result_lacks(self) -> None:
        """Collective. model.safetensors has only the weights that the module began with."""
        known = {
            name for weight in self._weights.all if weight.is_current() for name in weight.names
        }
        state = self._weights.state_dict(gathers=False)
        rest: dict[str, Tensor] = {
            name: value for name, value in state.items() if name not in known
        }
        if rest and self._run.place.rank == 0:
            torch.save(rest, Path(self._run.rank.output_folder()) / "model-rest.pt")
            self._run.rank.info(
                f"model.safetensors cannot hold '{next(iter(rest))}', so model-rest.pt has that "
                "part of the state_dict"
            )
