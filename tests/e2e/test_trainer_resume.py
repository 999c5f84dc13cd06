"""A Trainer's run goes on exactly from wherever it was stopped, and refuses to go on as another."""

import functools
import os
import random
import signal

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

from harness import Run, dshost
from lightning_modules import Classifier, points
from lightning_runs import (
    Raised,
    alone,
    assert_matches_lightning,
    assert_resumes_exactly,
    assert_same_bits,
    fit,
    on_ranks,
)


class Forgetful(Classifier):
    """It keeps its state everywhere but in a checkpoint."""

    def __init__(self):
        super().__init__()
        self.calls, self.losses, self.noise = 0, [], np.random.default_rng(0)
        self.register_buffer("bank", torch.zeros(0))
        self.register_buffer("unsaved", torch.ones(()), persistent=False)
        self.register_buffer("of_rank", torch.zeros(()))
        self.late = nn.LazyLinear(1)

    def on_train_start(self):
        self.warm = True
        self.head.bias.data.zero_()

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.warm = self.calls < 2
        self.unsaved = self.unsaved * 0.9
        factor = (
            self.noise.random() + random.random() + np.random.rand() + self.unsaved + self.of_rank
        )
        loss = self.loss(batch) * (factor + self.bank.sum() / self.calls + self.warm)
        self.bank = torch.cat([self.bank, loss.detach().tanh()[None]])
        self.losses.append(loss.detach())
        return loss + (self.late(batch[0]).square().mean() if hasattr(self, "late") else 0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.of_rank += 0.1 * self.global_rank

    def validation_step(self, batch, batch_idx):
        self.calls += 1
        super().validation_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.log("spread", torch.stack(self.losses).std())
        self.losses.clear()


def test_a_run_resumes_after_every_step(tmp_path):
    assert_resumes_exactly(
        Forgetful, tmp_path, range(10), accumulate_grad_batches=2, val_check_interval=4
    )
    result = load_file(tmp_path / "whole" / "model.safetensors") | torch.load(
        tmp_path / "whole" / "model-rest.pt"
    )
    assert (result["bank"].shape, result["late.weight"].shape) == ((20,), (1, 8))


class ForgetfulWithoutLazyLayer(Forgetful):
    def __init__(self):
        super().__init__()
        del self.late
        self.bank = torch.zeros(1)

    def on_train_batch_end(self, *arguments):
        super().on_train_batch_end(*arguments)
        self.bank = self.bank[-1:]


def test_each_rank_has_its_own_state_back(tmp_path):
    assert_resumes_exactly(ForgetfulWithoutLazyLayer, tmp_path, (2, 5), ranks=2)


class AccumulatesByHand(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.zero_grad()


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "auto"), (2, "ddp"), (2, "deepspeed_stage_2")])
def test_gradients_that_a_module_adds_up_itself_are_kept(ranks, strategy, tmp_path):
    whole = assert_resumes_exactly(AccumulatesByHand, tmp_path, (2, 4), ranks, strategy=strategy)
    assert_same_bits(assert_matches_lightning(AccumulatesByHand, ranks, strategy=strategy), whole)


class Noisy(Dataset):
    def __init__(self, log):
        self.data, self.log = points(76), log

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        with self.log.open("a") as file:
            print(index, file=file)
        x, y = self.data[index]
        return x + torch.randn(8) * random.random() + np.random.rand(), y


def augmented(log, workers):
    model = Classifier()
    model.train_dataloader = lambda: DataLoader(Noisy(log), 8, shuffle=True, num_workers=workers)
    return model


def test_workers_may_change_and_nothing_seen_is_loaded_again(tmp_path):
    def run(name, log, workers, *options):
        make = functools.partial(augmented, tmp_path / log, workers)
        return alone(fit, "dshost", make, max_epochs=1, run_dir=tmp_path / name, options=options)

    whole = run("whole", "all", 0)
    run("parts", "before", 2, "--stop-at-step", 4)
    assert_same_bits(run("parts", "after", 3), whole)
    order = (tmp_path / "all").read_text().split()
    assert sorted((tmp_path / "after").read_text().split()) == sorted(order[32:])


class Signalled(Forgetful):
    """Signals its own process group, workers and all, in one of its hooks."""

    where = None

    def train_dataloader(self):
        return DataLoader(
            points(76),
            8,
            shuffle=True,
            num_workers=1,
            collate_fn=lambda b: torch.utils.data.default_collate(b),
        )

    def signal(self, where):
        if (
            where == type(self).where
            and self.current_epoch == 0
            and not self.trainer.sanity_checking
        ):
            os.killpg(0, signal.SIGTERM)

    def on_train_batch_start(self, batch, batch_idx):
        self.signal(("train", batch_idx))

    def on_validation_batch_start(self, batch, batch_idx):
        self.signal(("validation", batch_idx))


def fit_signalled(where, **arguments):
    os.setpgid(0, 0)
    Signalled.where = where
    result = fit("dshost", Signalled, **arguments)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return result


@pytest.mark.parametrize("where", [("train", 3), ("validation", 1)])
def test_a_signal_to_all_processes_stops_and_saves(where, tmp_path):
    whole = alone(fit_signalled, None, run_dir=tmp_path / "whole")
    stopped = alone(fit_signalled, where, run_dir=tmp_path / "parts")
    assert (stopped["stopped"], stopped["step"]) == (True, 4 if where[0] == "train" else 10)
    assert "val_loss" not in stopped["metrics"]
    assert_same_bits(alone(fit_signalled, None, run_dir=tmp_path / "parts"), whole)


class WithPlateau(ForgetfulWithoutLazyLayer):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=9)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"},
        }


@pytest.mark.parametrize(
    ("ranks", "policy", "file"),
    [
        (1, {"every_n_train_steps": 4}, "epoch=0-step=4"),
        (1, {"every_n_train_steps": 10}, "epoch=0-step=10"),
        (1, {"save_on_train_epoch_end": False}, "epoch=1-step=20"),
        (2, {}, "epoch=0-step=5"),
    ],
)
def test_a_file_of_model_checkpoint_resumes_exactly(ranks, policy, file, tmp_path):
    def run(folder, **arguments):
        def callbacks():
            return [L.callbacks.ModelCheckpoint(tmp_path / folder, save_top_k=-1, **policy)]

        return on_ranks(
            ranks,
            fit,
            "dshost",
            WithPlateau,
            devices=ranks,
            max_epochs=4,
            callbacks=callbacks,
            **arguments,
        )

    whole = run("whole")
    path = tmp_path / "whole" / f"{file}.ckpt"
    assert torch.load(path, weights_only=True)["global_step"] == int(file.split("=")[-1])
    assert_same_bits(run("rest", ckpt_path=path), whole)


@pytest.mark.parametrize(("writer", "reader"), [("lightning", "dshost"), ("dshost", "lightning")])
def test_each_trainer_goes_on_from_the_others_file(writer, reader, tmp_path):
    def make():
        model = Classifier(dropout=0)
        model.train_dataloader = lambda: DataLoader(points(76), 8)
        return model

    whole = alone(
        fit, writer, make, callbacks=lambda: [L.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1)]
    )
    rest = alone(fit, reader, make, ckpt_path=tmp_path / "epoch=0-step=10.ckpt")
    torch.testing.assert_close(rest, whole, rtol=0, atol=1e-5)


def test_a_finished_run_gives_its_weights_again_and_can_be_extended(tmp_path):
    def run(name, steps):
        return alone(fit, "dshost", Forgetful, max_steps=steps, run_dir=tmp_path / name)

    short = run("extended", 7)
    assert_same_bits(run("extended", 7), short)
    assert_same_bits(run("extended", 15), run("long", 15))
    with pytest.raises(Raised, match="at step 15, past"):
        run("extended", 7)


def split_at_random():
    model = Classifier()
    generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big"))
    model.train_dataloader = lambda: DataLoader(random_split(points(76), [60, 16], generator)[0], 8)
    return model


@pytest.mark.parametrize(
    ("first", "second", "arguments", "named"),
    [
        (Classifier, functools.partial(Classifier, lr=0.5), {}, "hparams.lr: 0.01 -> 0.5"),
        (Classifier, Classifier, {"gradient_clip_val": 1}, "gradient_clip_val: None -> 1"),
        (split_at_random, split_at_random, {}, "the training data's"),
    ],
)
def test_a_changed_run_is_refused_until_that_is_allowed(first, second, arguments, named, tmp_path):
    alone(fit, "dshost", first, run_dir=tmp_path, options=["--stop-at-step", 3])
    with pytest.raises(Raised, match=f"(?s)UsageError.*{named}"):
        alone(fit, "dshost", second, run_dir=tmp_path, **arguments)
    assert (Run(tmp_path).summary["status"], Run(tmp_path).checkpoints) == ("stopped", [3])
    result = alone(
        fit, "dshost", second, run_dir=tmp_path, options=["--allow-changes"], **arguments
    )
    assert result["epoch"] == 2


class Cycled(Classifier):
    def __init__(self, peak=0.1, rise=0.3):
        super().__init__()
        self._hparams_initial.clear()  # so that only the optimizer and scheduler show a change
        self.peak, self.rise = peak, rise

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.peak, steps, pct_start=self.rise
        )
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def test_a_refusal_names_what_was_changed_and_not_what_follows_from_it(tmp_path):
    def named(folder, make, **arguments):
        with pytest.raises(Raised) as refusal:
            alone(fit, "dshost", make, run_dir=tmp_path / folder, **arguments)
        return [line[2:] for line in str(refusal.value).splitlines() if line.startswith("  ")]

    for folder, make in ("plain", Classifier), ("cycled", Cycled):
        alone(fit, "dshost", make, run_dir=tmp_path / folder, options=["--stop-at-step", 3])
    assert named("plain", functools.partial(Classifier, lr=0.5)) == ["hparams.lr: 0.01 -> 0.5"]
    assert named("cycled", Cycled, max_epochs=3) == ["scheduler 0: total_steps: 20 -> 30"]
    assert named("cycled", functools.partial(Cycled, peak=0.2, rise=0.5)) == [
        "optimizer 0, group 0: max_lr: 0.1 -> 0.2",
        "scheduler 0: its schedule phases changed",
    ]


class Counter(L.Callback):
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}


def test_ckpt_diff_passes_over_lightnings_paths_and_times_but_not_a_callbacks_state(tmp_path):
    def train(name, *more, count=1):
        def callbacks():
            saver = L.callbacks.ModelCheckpoint(
                tmp_path / f"{name}-files", monitor="val_loss", save_top_k=2, save_last=True
            )
            return [saver, L.callbacks.Timer("01:00:00:00"), Counter(count)]

        alone(
            fit,
            "dshost",
            Classifier,
            run_dir=tmp_path / name,
            callbacks=callbacks,
            options=["--log-every", 5, *more],
        )
        return tmp_path / name

    whole = train("whole")
    train("resumed", "--stop-at-step", 13)
    resumed = train("resumed")
    assert dshost("ckpt", "diff", whole, resumed).stdout == "no differences\n"
    other = train("other", count=2)
    record, verdict = dshost("ckpt", "diff", whole, other, status=1).stdout.splitlines()
    assert record.startswith("tensor state/model:training/checkpoint: ")
    assert verdict == "the weights are equal"
