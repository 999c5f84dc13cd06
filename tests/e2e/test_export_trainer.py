"""What a model asks of its Trainer and its scheduler, and the defaults that follow from it."""

import lightning
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from dshost.export import Refusal, export, graphs
from dshost.export.package import Package


@pytest.fixture
def defaults_of(monkeypatch, tmp_path):
    """Exports without compiling."""
    packages = []
    monkeypatch.setattr(graphs, "build", lambda *_: [])
    monkeypatch.setattr(Package, "write", lambda package, _: packages.append(package))

    def run(model, **arguments):
        export(model, tmp_path / "model.pt2", **arguments)
        return packages.pop().defaults

    return run


class Module(lightning.LightningModule):
    def __init__(self, schedule=lambda self, optimizer: {}, ask=lambda self: None):
        super().__init__()
        self.layer = nn.Linear(4, 1)
        self.schedule, self.ask = schedule, ask

    def training_step(self, x):
        self.ask(self)
        return self.layer(x).square().mean()

    def validation_step(self, x):
        self.log("val_score", self.layer(x).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.trainer.model.parameters(), 0.1)
        return {"optimizer": optimizer} | self.schedule(self, optimizer)


class Rows(lightning.LightningDataModule):
    def __init__(self, batch_size=lambda trainer: 8):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(torch.ones(40, 4), self.batch_size(self.trainer))


ANSWERS = """world_size num_devices num_nodes device_ids global_rank local_rank node_rank
is_global_zero accumulate_grad_batches gradient_clip_val limit_train_batches fast_dev_run max_steps
max_epochs estimated_stepping_batches num_training_batches model lightning_module datamodule
sanity_checking training validating testing predicting evaluating progress_bar_callback"""


def test_the_trainer_answers_as_lightnings_does(defaults_of):
    class Asked(Exception):
        pass

    def ask(module):
        answers.append({name: getattr(module.trainer, name) for name in ANSWERS.split()})
        raise Asked

    answers = []
    model, rows = Module(ask=ask), Rows()
    with pytest.raises(Refusal, match="Asked"):
        defaults_of(model, datamodule=rows, settings={"max-epochs": 3, "accumulate": 2})
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, accumulate_grad_batches=2, limit_val_batches=0, **quiet
    )
    with pytest.raises(Asked):
        trainer.fit(model, datamodule=rows)
    ours, theirs = answers
    assert ours == theirs


@pytest.mark.parametrize(
    ("settings", "batch", "step"), [({}, 8, 8), ({"devices": 4, "accumulate": 3}, 2, 24)]
)
def test_a_batch_shared_among_the_ranks_fixes_a_steps_samples(defaults_of, settings, batch, step):
    rows = Rows(lambda trainer: 8 // trainer.world_size)
    defaults = defaults_of(Module(), datamodule=rows, settings=settings)
    assert (defaults["batch-size"], defaults["global-batch-size"]) == (batch, step)
    assert "accumulate" not in defaults  # which dshost would refuse beside it


@pytest.mark.parametrize(
    ("ask", "samples"),
    [
        (lambda self: self.trainer.world_size, 16),
        (lambda self: self.trainer.num_training_batches, 16),
        (lambda self: self.print(self.trainer.global_step.dtype), None),
        (
            lambda self: isinstance(self.trainer.strategy, lightning.pytorch.strategies.Strategy),
            None,
        ),
    ],
)
def test_a_step_fixes_them_only_by_asking_for_the_ranks(defaults_of, ask, samples):
    defaults = defaults_of(Module(ask=ask), datamodule=Rows(), settings={"devices": 2})
    assert defaults.get("global-batch-size") == samples


def test_one_ranks_share_of_the_data_does_not_pass_for_all(defaults_of):
    class Shard(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(torch.ones(40, 4)[self.trainer.global_rank :: 2], 8)

    with pytest.raises(Refusal, match="dshost shares the data out itself"):
        defaults_of(Module(), datamodule=Shard(), settings={"devices": 2})


def cosine(length, interval):
    def schedule(module, optimizer):
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, length(module.trainer))
        return {"lr_scheduler": {"scheduler": scheduler, "interval": interval}}

    return Module(schedule)


@pytest.mark.parametrize(
    ("length", "interval", "total"),
    [
        (lambda trainer: trainer.estimated_stepping_batches, "step", None),
        (lambda trainer: trainer.max_epochs, "epoch", None),
        (lambda trainer: 2 * trainer.max_epochs, "epoch", 6),
        (lambda _: 3, "epoch", 3),
    ],
)
def test_a_schedule_as_long_as_the_run_follows_the_run(defaults_of, length, interval, total):
    defaults = defaults_of(cosine(length, interval), datamodule=Rows(), settings={"max-epochs": 3})
    assert (defaults["sched.name"], defaults.get("sched.total")) == ("cosine", total)


def rising(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)


def plain(**arguments):
    def loss(model, x):
        return {"loss": model(x).square().mean(), "score": model(x).mean()}

    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = {"optimizer": optimizer, "scheduler": rising(optimizer), "interval": "epoch"}
    return {"model": model, "loss": loss, "example": torch.ones(8, 4)} | schedule | arguments


def in_lightning(entry):
    return {"model": Module(lambda _, optimizer: entry(rising(optimizer))), "datamodule": Rows()}


@pytest.mark.parametrize(
    "make",
    [
        lambda: plain(monitor="score"),
        lambda: plain(monitor="val/score"),
        lambda: in_lightning(lambda x: {"lr_scheduler": x, "monitor": "val_score"}),
        lambda: in_lightning(lambda x: {"lr_scheduler": {"scheduler": x, "monitor": "val_score"}}),
    ],
)
def test_a_plateau_follows_the_models_monitor_and_mode(defaults_of, make):
    defaults = defaults_of(**make())
    assert (defaults["sched.monitor"], defaults["sched.mode"]) == ("val/score", "max")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (plain, "waits for a metric to rise, but none is named"),
        (lambda: in_lightning(lambda x: {"lr_scheduler": x}), "but none is named"),
        (lambda: plain(monitor="f1"), "Monitor one of: loss, score"),
    ],
)
def test_a_rising_plateau_never_falls_back_on_the_loss(defaults_of, make, message):
    with pytest.raises(Refusal, match=message):
        defaults_of(**make())
