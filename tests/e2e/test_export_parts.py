"""The parts of an export that need no compiler: schedules, data, and dshost-convert."""

import argparse
import itertools

import lightning
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torch.utils import data

from dshost.convert.state_dicts import ConversionError, convert
from dshost.export import Refusal
from dshost.export.batch import Layout
from dshost.export.compiler import _nll_loss_backward
from dshost.export.datasets import write_data
from dshost.export.lightning_module import lightning_source
from dshost.export.optimizers import plan_optimization
from dshost.export.plain_module import plain_steps
from dshost.export.source import Scheduler, Source
from dshost.export.weights import weights_of
from export_models import points
from harness import fit


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("step", lambda x: lr_scheduler.StepLR(x, 3, 0.5)),
        ("step", lambda x: lr_scheduler.ExponentialLR(x, 0.9)),
        ("cosine", lambda x: lr_scheduler.CosineAnnealingLR(x, 12)),
        ("cosine", lambda x: transformers.get_cosine_schedule_with_warmup(x, 3, 12)),
        ("constant", lambda x: transformers.get_constant_schedule_with_warmup(x, 3)),
    ],
)
def test_a_common_scheduler_becomes_a_named_schedule_with_the_same_rates(tmp_path, name, make):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True)
    scheduler = make(optimizer)
    source = Source(model, {}, {}, optimizer, Scheduler(scheduler, "step"))
    settings = plan_optimization(source, weights_of(model), {"max-steps": 12}).settings
    assert settings["sched.name"] == name

    expected = []
    for _ in range(12):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    flags = [f"--{key}={str(value).lower()}" for key, value in settings.items()]
    run = fit(tmp_path, *flags, "--max-steps", 12, "--log-every", 1, "toy")
    assert run.series("lr") == pytest.approx(expected)


def test_a_scheduler_that_asks_the_trainer_is_recorded_and_left_as_it_was():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5)
            scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / self.trainer.max_epochs)
            return {"optimizer": optimizer, "lr_scheduler": scheduler}

    settings = {"max-epochs": 4}
    source = lightning_source(Module(), None, {}, settings, ())
    plan = plan_optimization(source, weights_of(source.model), settings)
    assert plan.settings["sched.interval"] == "epoch"
    assert plan.tables[0][:4] == (1, 0.75, 0.5, 0.25)
    assert source.optimizer.param_groups[0]["lr"] == 0.5
    assert source.scheduler.instance.last_epoch == 0


def test_a_plateau_keeps_its_options_and_its_metric(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 2, min_lr=1e-5)
    source = Source(model, {}, {}, optimizer, Scheduler(plateau, "epoch", "val/accuracy"))
    settings = plan_optimization(source, weights_of(model), {}).settings
    config = fit(tmp_path, *(f"--{key}={x}" for key, x in settings.items()), "toy").config
    expected = {"name": "plateau", "monitor": "val/accuracy", "mode": "max", "factor": 0.5}
    expected |= {"patience": 2, "min-lr": 1e-5}
    assert {key: config[f"sched.{key}"] for key in expected} == expected


def test_a_step_size_that_is_no_int_is_recorded():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    scheduler = Scheduler(lr_scheduler.StepLR(optimizer, 6 / 3, 0.5), "epoch")
    plan = plan_optimization(Source(model, {}, {}, optimizer, scheduler), weights_of(model), {})
    assert plan.tables[0][:5] == (1, 1, 0.5, 0.5, 0.25)


class Sum(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch * 10

    def training_step(self, batch):
        return self.scale * batch.sum()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_transfer_hooks_of_both_owners_run_and_see_the_trainer():
    class Augmented(lightning.LightningDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch + 1 if self.trainer and self.trainer.training else batch

    steps = lightning_source(Sum(), Augmented(), {}, {}, ()).steps
    losses = {split: x.run(torch.ones(1), torch.zeros(2)).loss for split, x in steps.items()}
    assert losses == {"train": 20, "val": 10}


def test_a_later_stages_setup_does_not_replace_the_training_data():
    class Staged(lightning.LightningDataModule):
        def setup(self, stage):
            self.samples = [stage]

        def train_dataloader(self):
            return data.DataLoader(self.samples)

        test_dataloader = train_dataloader

    loaders = lightning_source(Sum(), Staged(), {}, {}, ()).loaders
    assert {split: x.dataset for split, x in loaders.items()} == {
        "train": ["fit"],
        "test": ["test"],
    }


def test_a_stream_without_a_length_may_have_a_number_of_epochs():
    class Stream(data.IterableDataset):
        def __iter__(self):
            yield torch.ones(1)

    loaders = {"train": data.DataLoader(Stream())}
    assert lightning_source(Sum(), None, loaders, {"max-epochs": 2}, ()).loaders == loaders


def test_a_models_own_train_is_called_and_a_part_left_evaluating_stays_so():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    model = FrozenNorm(nn.BatchNorm1d(2), nn.Dropout().eval(), nn.Dropout())
    plain_steps(model, None, None)
    assert [part.training for part in model] == [False, False, True]


def test_a_tokenizers_batch_keeps_its_attributes():
    ids = torch.ones(2, 3, dtype=torch.long)
    layout = Layout.of([(transformers.BatchEncoding({"input_ids": ids}), ids[:, 0])], None, "cpu")
    assert list(layout.example) == ["0.input_ids", "1"]
    encoding, _ = layout.batch([ids + 1, ids[:, 0]])
    assert encoding.to("cpu").input_ids.equal(ids + 1)
    assert list({**encoding}) == ["input_ids"]


def test_what_a_loaders_subclass_does_to_its_batches_is_written(tmp_path):
    class Doubling(data.DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    write_data({"train": Doubling(torch.ones(3), 2)}, tmp_path)
    assert load_file(tmp_path / "train.safetensors")["0"].tolist() == [2, 2, 2]


def test_a_shuffled_loader_is_written_whole_and_in_the_datas_order(tmp_path):
    samples = points(19, 0)
    write_data({"train": data.DataLoader(samples, 8, shuffle=True, drop_last=True)}, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["train.safetensors"]
    written = load_file(tmp_path / "train.safetensors")
    torch.testing.assert_close(written, dict(zip("01", samples.tensors, strict=True)))


def pairs(side):
    def collate(samples):
        sources, targets = zip(*samples, strict=True)
        return {
            "source": pad_sequence(sources, True, 0, side),
            "target": pad_sequence(targets, True, -100, side),
        }

    return data.DataLoader(
        [(torch.ones(n), torch.ones(7 - n)) for n in (1, 2, 4, 5)], 2, collate_fn=collate
    )


def test_each_sequence_is_written_with_its_own_lengths_and_padding(tmp_path):
    loader = pairs("right")
    write_data({"val": loader}, tmp_path)
    written = load_file(tmp_path / "val.safetensors")
    assert written.pop("source.lengths").tolist() == [1, 2, 4, 5]
    assert written.pop("target.lengths").tolist() == [6, 5, 3, 2]
    assert written.pop("lengths").tolist() == [6, 5, 4, 5]
    torch.testing.assert_close(written, loader.collate_fn(loader.dataset))


def test_an_endless_loader_is_refused_and_leaves_nothing(tmp_path):
    with pytest.raises(Refusal, match="train loader has not ended after 100,000 batches"):
        write_data({"train": itertools.repeat(torch.ones(1))}, tmp_path)
    assert not list(tmp_path.iterdir())


def test_padding_on_the_left_is_refused(tmp_path):
    with pytest.raises(Refusal, match="Pad on the right"):
        write_data({"train": pairs("left")}, tmp_path)


def test_a_tensors_own_lengths_cut_it_and_must_fit_it(tmp_path):
    x, y = torch.randn(8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 4

    def train(name, status=0, **tensors):
        (tmp_path / name).mkdir()
        save_file({"y": y, **tensors}, tmp_path / name / "train.safetensors")
        plugin = ("--plugin", "tensors", "--tensors.dir", tmp_path / name)
        return fit(tmp_path / name, *plugin, "toy", status=status)

    lengths = {"x.lengths": torch.full((8,), 8)}
    assert (
        train("padded", x=x.repeat(1, 2), **lengths).weights_hash == train("cut", x=x).weights_hash
    )
    assert "too narrow for sample 0" in train("narrow", 1, x=x[:, :5].clone(), **lengths).stderr


class Hyperparameter:
    def __init__(self):
        self.width = 3


def test_convert_takes_tied_weights_and_skips_the_objects_beside_them(tmp_path):
    shared = torch.ones(2, 3).t()
    weights = {"net._orig_mod.a": shared, "net.b": shared, "teacher.a": shared}
    options = argparse.Namespace(size=Hyperparameter())
    torch.save({"state_dict": weights, "hyper_parameters": options}, tmp_path / "a.ckpt")
    assert convert(tmp_path / "a.ckpt", tmp_path / "a.safetensors", prefix="net.") == ["teacher.a"]
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), {"a": shared, "b": shared})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"student": {"a": torch.ones(1)}, "ema": {"a": torch.ones(1)}}, "--key: student, ema"),
        (nn.Linear(1, 1), "state_dict()"),
    ],
)
def test_convert_says_what_to_do_if_the_weights_are_not_plain_to_see(tmp_path, content, message):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(ConversionError) as caught:
        convert(tmp_path / "a.pt", tmp_path / "a.safetensors")
    assert message in str(caught.value)


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("class_weights", [None, torch.tensor([0.5, 0.0, 2.0, 3.0])])
@pytest.mark.parametrize("ignored", [-100, 2])
@pytest.mark.parametrize("labels", [[3, 2, 0, None, 1], [None, None], 3])
def test_the_fused_gradient_of_nll_loss_is_atens(reduction, class_weights, ignored, labels):
    if isinstance(labels, list):
        labels = [ignored if label is None else label for label in labels]
    labels = torch.tensor(labels)
    scores = torch.randn(*labels.shape, 4)
    settings = labels, class_weights, reduction, ignored
    loss, total = torch.ops.aten.nll_loss_forward(scores, *settings)
    arguments = torch.randn_like(loss), scores, *settings, total
    expected = torch.ops.aten.nll_loss_backward(*arguments)
    torch.testing.assert_close(_nll_loss_backward(*arguments), expected)
