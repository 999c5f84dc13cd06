"""What a Python model keeps outside its state_dict, and what a later call may change."""

import collections
import contextlib
import dataclasses
import functools
import os
import random

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch import nn

from harness import Run
from lightning_modules import Classifier
from lightning_runs import (
    Raised,
    alone,
    assert_matches_lightning,
    assert_resumes_exactly,
    assert_same_bits,
    fit,
    on_ranks,
    trainer_of,
)

Experience = collections.namedtuple("Experience", ["inputs", "labels"])


class ReplayBuffer:
    def __init__(self):
        self.memory = collections.deque(maxlen=3)


@dataclasses.dataclass
class Tally:
    total: float = 0.0


class Hoarding(Classifier):
    def __init__(self):
        super().__init__()
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.projection = torch.tensor(random.SystemRandom().random())
        self.table, self.bank = np.zeros(2**17), torch.zeros(2**17)
        self.long_list = [0.0] * 2**17
        self.counts, self.buffer, self.tally = collections.Counter(), ReplayBuffer(), Tally()
        self.shared = shared = [1.0]
        self.read_shared = lambda: shared[0]

    def training_step(self, batch, batch_idx):
        self.table[5] += 1
        self.bank.data[7] += 1
        self.long_list[9] += 1
        self.shared[0] *= 0.9
        self.counts[batch_idx % 2] += 1
        self.tally.total += 1
        self.buffer.memory.append(Experience(*batch))
        oldest = self.buffer.memory[0]
        seen = self.table[5] + self.bank[7] + self.long_list[9] + self.counts[0] + self.tally.total
        loss = self.loss([oldest.inputs, oldest.labels]) * (self.read_shared() + 1 / seen)
        return loss * self.log_alpha.exp().sum()

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), self.log_alpha], lr=0.05, momentum=0.5)


def test_large_shared_trained_and_nested_attributes_resume_exactly(tmp_path):
    assert_resumes_exactly(Hoarding, tmp_path, (3, 12))
    assert Run(tmp_path / "parts").summary["exact"]


def projection_after(folder, *options):
    model = Hoarding()
    drawn = model.projection.item()
    fit("dshost", lambda: model, run_dir=folder, options=options)
    return drawn, model.projection.item()


def test_a_resume_has_the_first_starts_unseeded_draws(tmp_path):
    first, _ = alone(projection_after, tmp_path, "--stop-at-step", 2)
    drawn, kept = alone(projection_after, tmp_path)
    assert kept == first != drawn


class KeepsObjects(Classifier):
    def on_train_start(self):
        self.things = []

    def on_train_batch_end(self, *_):
        self.things.append(object())


def test_what_cannot_be_saved_is_named(tmp_path):
    for options in (["--stop-at-step", 2], []):
        alone(fit, "dshost", KeepsObjects, run_dir=tmp_path, options=options)
    assert not Run(tmp_path).summary["exact"]
    assert "self.things had changed" in (tmp_path / "logs" / "rank-0.log").read_text()


class Scatters(Classifier):
    def on_train_batch_start(self, *_):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


def test_an_operation_without_a_deterministic_kernel_is_named_once(tmp_path):
    alone(fit, "dshost", Scatters, run_dir=tmp_path, deterministic="warn")
    assert Run(tmp_path).summary["inexact_because_of"] == ["put_"]
    assert (tmp_path / "logs" / "rank-0.log").read_text().count("put_ has no deterministic") == 1


class Weighted(Classifier):
    def __init__(self, factor, is_frozen):
        super().__init__(dropout=0)
        self.factor = torch.tensor(factor)
        self.stem.requires_grad_(not is_frozen)

    def loss(self, batch):
        return super().loss(batch) * self.factor

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(super().train_dataloader().dataset, 8)


def test_a_script_may_go_on_from_a_file_with_other_settings(tmp_path):
    saving = lambda: [L.callbacks.ModelCheckpoint(tmp_path, "first")]  # noqa: E731
    alone(fit, "dshost", functools.partial(Weighted, 1.0, True), max_epochs=1, callbacks=saving)
    make = functools.partial(Weighted, 3.0, False)
    assert_matches_lightning(make, ckpt_path=tmp_path / "first.ckpt", accumulate_grad_batches=4)


class SwapsToSave(Classifier):
    def on_save_checkpoint(self, checkpoint):
        self.head.weight.data.mul_(0.5)
        self.trainer.optimizers[0].param_groups[0]["eps"] = 1


def test_dshosts_own_saves_leave_no_effect_of_the_hook():
    assert_matches_lightning(SwapsToSave, options=["--ckpt.every", 3])


class Decay(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, rule):
        self.rule = rule
        super().__init__(optimizer)

    def get_lr(self):
        return [self.rule(self.last_epoch)]


class Scheduled(Classifier):
    def __init__(self, first=0.1, gamma=0.5):
        super().__init__()
        del self._hparams_initial
        self.first, self.gamma = first, gamma

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.first)
        if self.gamma is None:
            return [optimizer], [Decay(optimizer, lambda epoch: 0.1 / (1 + epoch))]
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, self.gamma)]


def test_a_scheduler_may_hold_a_lambda(tmp_path):
    assert_resumes_exactly(functools.partial(Scheduled, gamma=None), tmp_path, [3])


def test_a_changed_rate_or_schedule_is_refused_and_takes_effect_once_allowed(tmp_path):
    def run(make, *options):
        words = ["--log-every", 10, *options]
        alone(fit, "dshost", make, max_epochs=3, run_dir=tmp_path, options=words)

    run(Scheduled, "--stop-at-step", 13)
    with pytest.raises(Raised, match=r"scheduler 0: gamma: 0.5 -> 0.25"):
        run(functools.partial(Scheduled, gamma=0.25))
    run(functools.partial(Scheduled, 0.01, 0.25), "--allow-changes")
    assert Run(tmp_path).series("lr") == pytest.approx([0.1, 0.005, 0.00125])


def seeded(seed, variables=(), **arguments):
    os.environ.update(variables)
    return fit("dshost", lambda: (L.seed_everything(seed), Classifier())[1], **arguments)


def test_another_seed_or_first_file_is_refused(tmp_path):
    alone(seeded, 1, run_dir=tmp_path)
    with pytest.raises(Raised, match="seed_everything: 1 -> 2"):
        alone(seeded, 2, run_dir=tmp_path)
    with pytest.raises(Raised, match=r"ckpt_path=.*epoch=0.ckpt' would be ignored"):
        alone(seeded, 1, run_dir=tmp_path, ckpt_path="epoch=0.ckpt")


def test_each_run_of_a_restarted_job_finds_its_own_directory(tmp_path):
    def run(seed, attempt, *options):
        variables = {
            "TORCHELASTIC_ERROR_FILE": f"{tmp_path}/agent/attempt_{attempt}/0/error.json",
            "TORCHELASTIC_RESTART_COUNT": str(attempt),
        }
        return alone(seeded, seed, variables, default_root_dir=tmp_path, options=options)

    first = run(1, 0)
    assert run(2, 0, "--stop-at-step", 3)["stopped"]
    assert_same_bits(run(1, 1), first)
    # This start has drawn a new seed.
    assert_same_bits(run(7, 1), alone(seeded, 2))
    assert len(list(tmp_path.glob("runs/Classifier/*"))) == 2


def in_stages(kind, stop=(), **arguments):
    L.seed_everything(0)
    model = Classifier()
    trainer_of(kind, max_epochs=1, **arguments).fit(model)
    model.stem.requires_grad_(False)
    model.head.weight.data.zero_()
    with contextlib.suppress(SystemExit):
        trainer = trainer_of(kind, max_epochs=2, **arguments | dict(stop))
        trainer.fit(model)
        return model.state_dict(), trainer.test(model, verbose=False)


def test_a_second_fit_keeps_the_scripts_changes_and_resumes_by_itself(tmp_path):
    alone(in_stages, "dshost", {"options": ["--stop-at-step", 4]}, run_dir=tmp_path)
    assert Run(tmp_path / "fit-2").checkpoints == [4]
    ours = alone(in_stages, "dshost", run_dir=tmp_path)
    torch.testing.assert_close(ours, alone(in_stages, "lightning"))


def fit_and_test(options):
    model, trainer = Classifier(), trainer_of("dshost", max_epochs=1, options=options)
    trainer.fit(model)
    trained = {name: each.clone() for name, each in model.state_dict().items()}
    trainer.test(model, verbose=False)
    return trained, dict(model.state_dict())


def test_init_from_does_not_come_back_after_the_fit(tmp_path):
    alone(fit, "dshost", Classifier, run_dir=tmp_path)
    options = ["--init-from", tmp_path / "model.safetensors", "--init-partial"]
    assert_same_bits(*alone(fit_and_test, options))


class Spectral(Classifier):
    def __init__(self):
        torch.manual_seed(int(os.environ["LOCAL_RANK"]))
        super().__init__()
        self.spectrum = nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        self.register_buffer("basis", torch.randn(3), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.spectrum.abs() + self.basis


def test_ranks_begin_with_rank_0s_complex_weights_and_unsaved_buffers():
    ours = assert_matches_lightning(Spectral, 2)
    assert_same_bits(on_ranks(2, fit, "dshost", Spectral, devices=2)[1]["weights"], ours["weights"])


def test_omegaconfs_missing_values_are_left_alone(tmp_path):
    from omegaconf import OmegaConf

    class Configured(Classifier):
        def __init__(self):
            super().__init__()
            self._hparams_initial = OmegaConf.create({"unused": "???", "inner": {"width": 3}})

    assert_resumes_exactly(Configured, tmp_path, [3])
