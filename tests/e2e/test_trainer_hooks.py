"""dshost.Trainer calls the hooks, logs and counts as Lightning's own does."""

import copy
import csv
import inspect
import pickle

import lightning.pytorch as L
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from lightning_modules import Classifier, points
from lightning_runs import Raised, alone, assert_matches_lightning, fit, on_ranks, trainer_of

CALLBACK_HOOKS = [
    name for name in vars(L.Callback) if name.startswith(("on_", "setup", "teardown"))
]
MODULE_HOOKS = [
    name
    for base in (L.core.hooks.ModelHooks, L.core.hooks.DataHooks, L.core.hooks.CheckpointHooks)
    for name, member in vars(base).items()
    if inspect.isfunction(member) and not name.startswith(("_", "configure_sharded"))
] + [
    *("training_step", "validation_step", "test_step", "predict_step", "backward"),
    *("configure_callbacks", "configure_optimizers", "configure_gradient_clipping"),
    *("optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
]


def traced(base, names, calls, trainer_of_call):
    """A subclass in which each hook notes that it was called, and what the Trainer then says."""

    def noting(name):
        def hook(self, *arguments, **keywords):
            trainer = trainer_of_call(self, arguments)
            numbers = [each for each in arguments if type(each) is int]
            place = (
                trainer.global_step,
                trainer.current_epoch,
                trainer.is_last_batch,
                trainer.state.stage,
            )
            calls.append(
                (
                    base.__name__,
                    name,
                    *numbers,
                    *place,
                    torch.is_grad_enabled() if "step" in name else None,
                )
            )
            return getattr(base, name)(self, *arguments, **keywords)

        hook.__signature__ = inspect.signature(getattr(base, name))
        return hook

    return type(base.__name__, (base,), {name: noting(name) for name in names})


def trace(kind, command="fit", **arguments):
    calls = []
    model = traced(Classifier, MODULE_HOOKS, calls, lambda self, _: self.trainer)(samples=36)
    callback = traced(L.Callback, CALLBACK_HOOKS, calls, lambda _, given: given[0])()
    getattr(trainer_of(kind, **{"max_epochs": 2, "callbacks": [callback]} | arguments), command)(
        model
    )
    # PyTorch's optimizers call their closures without gradients, and dshost's fused one with them.
    return [call[:-1] if "optimizer_step" in call[1] else call for call in calls]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"accumulate_grad_batches": 2, "val_check_interval": 3},
        {"max_steps": 7, "check_val_every_n_epoch": 2},
        {"val_check_interval": 4, "check_val_every_n_epoch": None, "limit_val_batches": 1},
        {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 0.5},
        {"fast_dev_run": 2},
        {"max_epochs": 0},
        {"command": "validate"},
        {"command": "test"},
        {"command": "predict"},
    ],
    ids=str,
)
def test_every_hook_comes_when_lightning_calls_it(arguments):
    ours = alone(trace, "dshost", **arguments)
    assert len(ours) > 8
    assert ours == alone(trace, "lightning", **arguments)


class Logging(Classifier):
    def __init__(self):
        super().__init__(dropout=0)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log(
            "largest", batch[0].max(), reduce_fx="max", on_step=False, on_epoch=True, sync_dist=True
        )
        self.log(
            "seen", len(batch[0]), reduce_fx="sum", on_step=False, on_epoch=True, sync_dist=True
        )
        self.log("unlisted", 1.0, logger=False)
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.log("doubled", 2 * self.trainer.callback_metrics["train_loss_epoch"], sync_dist=True)

    def val_dataloader(self):
        return [DataLoader(points(count, 2), batch_size=8) for count in (20, 10)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", self.loss(batch), on_step=True, sync_dist=True)
        self.log(
            f"size_{dataloader_idx}",
            len(batch[0]),
            add_dataloader_idx=False,
            batch_size=1,
            sync_dist=True,
        )


def logged_rows(kind, folder, ranks):
    logger = L.loggers.CSVLogger(folder, name=kind, version=0)
    monitor = lambda: [L.callbacks.LearningRateMonitor("step")]  # noqa: E731
    arguments = {"logger": logger, "log_every_n_steps": 3, "callbacks": monitor, "devices": ranks}
    metrics = on_ranks(ranks, fit, kind, Logging, **arguments)[0]["metrics"]
    with (folder / kind / "version_0" / "metrics.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)], metrics


@pytest.mark.parametrize("ranks", [1, 2])
def test_loggers_and_callbacks_get_lightnings_values(ranks, tmp_path):
    ours, our_metrics = logged_rows("dshost", tmp_path, ranks)
    theirs, their_metrics = logged_rows("lightning", tmp_path, ranks)
    assert len(ours) > 10
    assert ours == [pytest.approx(row, abs=1e-5) for row in theirs]
    assert our_metrics == pytest.approx(their_metrics, abs=1e-5)


class ByRank(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("rank", float(self.global_rank))
        if self.global_rank == 1:
            self.log("only_there", 7.0)


def test_an_epochs_values_are_means_over_ranks_even_without_sync_dist():
    for result in on_ranks(2, fit, "dshost", ByRank, devices=2, max_epochs=1):
        assert (result["metrics"]["rank"], result["metrics"]["only_there"]) == (0.5, 7)


def evaluations(kind):
    L.seed_everything(0)
    model, trainer = Logging(), trainer_of(kind, max_epochs=1)
    trainer.fit(model)
    tested = trainer.test(model, verbose=False)
    return trainer.validate(model, verbose=False), tested, trainer.predict(model), model.training


def test_validate_test_and_predict_return_what_lightning_returns():
    torch.testing.assert_close(alone(evaluations, "dshost"), alone(evaluations, "lightning"))


class StopsItself(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.should_stop |= self.global_step == 11
        return -1 if batch_idx == 7 else None


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 1 else {"loss": self.loss(batch), "extra": batch_idx}


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (StopsItself, {"max_epochs": 5}),
        (StopsItself, {"max_epochs": 5, "min_steps": 16}),
        (Skipping, {"accumulate_grad_batches": 2}),
        (Classifier, {"overfit_batches": 2, "profiler": "simple", "detect_anomaly": True}),
        (Classifier, {"precision": "64-true"}),
        (Classifier, {"callbacks": lambda: [L.callbacks.GradientAccumulationScheduler({1: 3})]}),
        (
            Classifier,
            {
                "callbacks": lambda: [L.callbacks.StochasticWeightAveraging(0.01, 1, 1)],
                "max_epochs": 3,
            },
        ),
        (Classifier, {"callbacks": lambda: [L.callbacks.EMAWeightAveraging(decay=0.9)]}),
        (
            Classifier,
            {
                "callbacks": lambda: [
                    L.callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)
                ],
                "max_epochs": 9,
            },
        ),
        (
            Classifier,
            {"callbacks": lambda: [L.callbacks.TQDMProgressBar()], "enable_progress_bar": True},
        ),
    ],
)
def test_lightnings_arguments_and_callbacks_have_their_effect(make, arguments):
    assert_matches_lightning(make, **arguments)


class SkippingOnOneRank(Classifier):
    def training_step(self, batch, batch_idx):
        return None if (batch_idx + self.global_rank) % 2 or batch_idx == 2 else self.loss(batch)


def test_a_step_may_return_none_on_some_ranks():
    first, second = on_ranks(2, fit, "dshost", SkippingOnOneRank, devices=2)
    assert first["step"] == 10
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


class AddsModules(Classifier):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(self.stem)

    def validation_step(self, batch, batch_idx):
        self.stem.extend(torch.nn.Identity() for _ in range(2))


def test_layers_train_again_after_a_validation_that_adds_modules():
    assert_matches_lightning(AddsModules)


class Graphs:
    def __init__(self, samples):
        self.x, self.y = torch.utils.data.default_collate(samples)

    def __iter__(self):
        return iter([("x", self.x), ("y", self.y)])


class Totalling(Classifier):
    def val_dataloader(self):
        return DataLoader(points(20, 2), batch_size=8, collate_fn=Graphs)

    def validation_step(self, batch, batch_idx):
        self.log("size", len(batch.x), sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("total", self.all_gather(torch.tensor(10.0)).sum(), reduce_fx="sum")


def test_batches_of_any_class_weigh_their_values_and_totals_count_once():
    metrics = on_ranks(2, fit, "dshost", Totalling, devices=2, max_epochs=1)[0]["metrics"]
    assert (metrics["size"], metrics["total"]) == (pytest.approx(6.8), 20)


class Uneven(Classifier):
    def train_dataloader(self):
        return DataLoader(points(64 + 16 * self.global_rank), batch_size=8)


def test_an_epoch_and_its_validation_follow_the_rank_with_the_fewest_batches():
    for result in on_ranks(2, fit, "dshost", Uneven, devices=2, use_distributed_sampler=False):
        assert result["step"] == 16
        assert "val_loss" in result["metrics"]


class Copying(Classifier):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        with self.trainer.model.no_sync():
            copies = [copy.deepcopy(self.trainer), pickle.loads(pickle.dumps(self.trainer))]
        assert [each.global_step for each in copies] == [self.global_step] * 2


def test_a_hook_may_copy_the_trainer_and_treat_its_model_as_ddp():
    strategy = L.strategies.DDPStrategy(broadcast_buffers=True, find_unused_parameters=True)
    results = on_ranks(2, fit, "dshost", Copying, devices=2, max_steps=2, strategy=strategy)
    assert results[0]["step"] == 2


class OwnPrecision(L.plugins.Precision):
    def pre_backward(self, tensor, module):
        return tensor * 2


class TakesItsOwnBatches(Classifier):
    def training_step(self, dataloader_iter):
        pass


@pytest.mark.parametrize(
    ("make", "arguments", "named"),
    [
        (TakesItsOwnBatches, {}, r"training_step\(dataloader_iter\)"),
        (Classifier, {"plugins": [OwnPrecision()]}, "OwnPrecision.pre_backward"),
        (Classifier, {"strategy": "xla"}, "strategy='xla'"),
        (Classifier, {"strategy": L.strategies.DDPStrategy(ddp_comm_hook=print)}, "ddp_comm_hook"),
        (Classifier, {"callbacks": lambda: [L.callbacks.BatchSizeFinder()]}, "BatchSizeFinder"),
        (Classifier, {"options": ["--max-steps", "3"]}, "use the Trainer's argument max_steps"),
        (Classifier, {"options": ["--optim.name", "sgd"]}, "configure_optimizers"),
        (Classifier, {"options": ["--ckpt.evry", "3"]}, "ckpt.every"),
    ],
)
def test_what_cannot_be_honoured_is_named(make, arguments, named):
    with pytest.raises(Raised, match=f"UsageError: .*{named}"):
        alone(fit, "dshost", make, **arguments)
