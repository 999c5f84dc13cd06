"""Python models have what C++ ones have: sharding, 16-bit precision, callbacks, and replay."""

import functools

import lightning.pytorch as L
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness import Run
from lightning_modules import Block, Classifier
from lightning_runs import (
    Raised,
    alone,
    assert_matches_lightning,
    assert_resumes_exactly,
    assert_same_bits,
    fit,
    on_ranks,
    project,
    train_project,
)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_1", "deepspeed_stage_2", "fsdp"])
def test_a_sharded_run_is_lightnings_ddp_and_resumes_exactly(strategy, tmp_path):
    arguments = {"strategy": strategy, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    whole = assert_resumes_exactly(Classifier, tmp_path, [2], ranks=2, **arguments)
    assert_same_bits(assert_matches_lightning(Classifier, 2, **arguments), whole)
    assert_same_bits(load_file(tmp_path / "whole" / "model.safetensors"), whole["weights"])


class Measuring(Classifier):
    def on_train_batch_end(self, *_):
        self.log("held", float(self.blocks[0].linear.weight.norm()))


def test_stage_3_frees_the_layers_and_says_so_to_whoever_reads_them():
    with pytest.raises(Raised, match="`norm` reads them outside it; use stage 2"):
        on_ranks(2, fit, "dshost", Measuring, devices=2, strategy="fsdp")


class LoggingNorms(Classifier):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(L.utilities.grad_norm(self, norm_type=2))


def test_a_sharded_run_says_that_it_has_no_whole_gradients_to_measure():
    with pytest.raises(Raised, match="no whole gradients, but `norm` reads one"):
        on_ranks(2, fit, "dshost", LoggingNorms, devices=2, strategy="deepspeed_stage_2")


class Checkpointing(Classifier):
    def __init__(self, around):
        super().__init__()
        self.around = around
        for block in self.blocks if around == "the forward method" else ():
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def forward(self, x):
        x = self.stem(x)
        for part in [self.blocks] if self.around == "all" else self.blocks:
            if self.around == "the forward method" or not self.training:
                x = part(x)
            else:
                x = checkpoint(part, x, use_reentrant=self.around == "each, reentrant")
        return self.head(x)


@pytest.mark.parametrize("around", ["the forward method", "each", "each, reentrant", "all"])
def test_stage_3_bears_the_modules_own_activation_checkpointing(around):
    make = functools.partial(Checkpointing, around)
    sharded = on_ranks(2, fit, "dshost", make, devices=2, strategy="fsdp")
    plain = on_ranks(2, fit, "dshost", Classifier, devices=2)
    torch.testing.assert_close(sharded, plain, rtol=0, atol=1e-5)


class CallsBackward(Classifier):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.loss(batch).backward()
        self.optimizers().step()


def test_a_sharded_run_does_not_miss_a_backward_pass_of_the_modules_own():
    with pytest.raises(Raised, match=r"needs self\.manual_backward"):
        on_ranks(2, fit, "dshost", CallsBackward, devices=2, strategy="deepspeed_stage_2")


def test_fsdps_policies_choose_the_units_and_recompute_them(tmp_path):
    strategy = L.strategies.FSDPStrategy(
        auto_wrap_policy={Block}, activation_checkpointing_policy={Block}
    )
    assert_matches_lightning(Classifier, 2, strategy=strategy, run_dir=tmp_path)
    assert (Run(tmp_path).config["sharded.stage"], Run(tmp_path).config["recompute"]) == (3, True)


def test_checkpoints_pass_between_sharded_and_whole_runs(tmp_path):
    def run(strategy, **arguments):
        return on_ranks(2, fit, "dshost", Classifier, devices=2, strategy=strategy, **arguments)[0]

    whole = run("fsdp", callbacks=lambda: [L.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1)])
    file = tmp_path / "epoch=0-step=5.ckpt"
    assert_same_bits(run("fsdp", ckpt_path=file), whole)
    torch.testing.assert_close(run("ddp", ckpt_path=file), whole, rtol=0, atol=1e-5)
    run("ddp", run_dir=tmp_path / "run", options=["--stop-at-step", 3])
    run("fsdp", run_dir=tmp_path / "run", options=["--stop-at-step", 7])
    torch.testing.assert_close(run("ddp", run_dir=tmp_path / "run"), whole, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("gan", "deepspeed_stage_2"),
        ("mean_teacher", "deepspeed_stage_1"),
        pytest.param("tied_transformer", "fsdp", marks=pytest.mark.slow),
        pytest.param("bert_classifier", "fsdp", marks=pytest.mark.slow),
        pytest.param("lora_stream", "fsdp", marks=pytest.mark.slow),
        pytest.param("finetune_backbone", "deepspeed_stage_2", marks=pytest.mark.slow),
    ],
)
def test_projects_train_sharded_as_they_do_whole(name, strategy, tmp_path):
    project(name)
    sharded, whole = (
        on_ranks(2, train_project, name, "dshost", tmp_path, 2, strategy=each)[0]["weights"]
        for each in (strategy, "ddp")
    )
    torch.testing.assert_close(sharded, whole, rtol=0, atol=1e-5)


def test_an_optimizer_that_needs_whole_weights_is_not_sharded(tmp_path):
    with pytest.raises(Raised, match="LBFGS is not known to update each element independently"):
        on_ranks(
            2, train_project, "lbfgs_ridge", "dshost", tmp_path, 2, strategy="deepspeed_stage_1"
        )


def test_bf16_is_lightnings():
    arguments = {
        "precision": "bf16-mixed",
        "options": ["--cpu.kernels", "libtorch"],
        "max_steps": 1,
    }
    assert_matches_lightning(Classifier, atol=0, **arguments)


@pytest.mark.parametrize("ranks", [1, 2])
def test_fp16_lowers_its_loss_scale_and_resumes_exactly(ranks, tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2**21, growth_interval=3)
    fp16 = L.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    assert_resumes_exactly(Classifier, tmp_path, (1, 6), ranks, plugins=[fp16], max_epochs=6)
    run = Run(tmp_path / "whole")
    assert run.summary["skipped_steps"] > 1
    assert max(run.series("loss_scale")) < 2**21
    assert max(run.series("grad_norm")) < 100
    assert run.series("val/loss")[-1] < 0.6 * run.series("val/loss")[0]


class Poisoned(Classifier):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.BatchNorm1d(8), self.stem)

    def training_step(self, batch, batch_idx):
        return self.loss([batch[0] * (torch.nan if batch_idx == 2 else 1), batch[1]])


def test_a_loss_that_is_not_finite_ends_the_run_or_is_skipped(tmp_path):
    with pytest.raises(Raised, match="RunError: the loss is not finite in step 3"):
        alone(fit, "dshost", Poisoned, run_dir=tmp_path / "failed")
    assert Run(tmp_path / "failed").summary["status"] == "failed"
    result = alone(
        fit, "dshost", Poisoned, run_dir=tmp_path / "run", options=["--non-finite", "skip"]
    )
    assert all(weight.isfinite().all() for weight in result["weights"].values())
    assert Run(tmp_path / "run").summary["skipped_steps"] == 2


def test_dshosts_callbacks_steer_and_record_a_trainer(tmp_path):
    options = ["--plugin", "early-stop", "--early-stop.patience", 1, "--early-stop.min-delta", 9]
    options += [
        "--plugin",
        "tensorboard",
        "--plugin",
        "profile",
        "--ckpt.monitor",
        "train/loss_epoch",
    ]
    options += ["--early-stop.monitor", "val/loss", "--log-every", 4, "--ckpt.mode", "min"]
    result = alone(fit, "dshost", Classifier, max_epochs=9, run_dir=tmp_path, options=options)
    run = Run(tmp_path)
    assert (result["epoch"], run.summary["stopped_early"]) == (2, True)
    assert run.series("val/loss")[-1] == result["metrics"]["val_loss"]
    assert run.series("train/loss_epoch")[-1] == result["metrics"]["train_loss_epoch"]
    assert (tmp_path / "checkpoints" / "best").resolve().name == "step-00000020"
    assert list(tmp_path.glob("tensorboard/events.*"))


class SecondOrder(Classifier):
    def loss(self, batch):
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=self.training)
        per_sample = torch.func.vmap(
            torch.func.grad(lambda row: self.stem(row[None]).square().sum())
        )(batch[0])
        return super().loss(batch) + 0.1 * slope.square().mean() + 0.1 * per_sample.square().mean()


def test_dshosts_kernels_bear_second_derivatives_and_torch_func():
    assert_matches_lightning(SecondOrder)


class Compiled(Classifier):
    def __init__(self):
        super().__init__(dropout=0)
        self.blocks = torch.compile(self.blocks)


@pytest.mark.slow
def test_a_part_that_inductor_has_compiled_trains_and_resumes(tmp_path):
    assert_matches_lightning(Compiled)
    assert_resumes_exactly(Compiled, tmp_path, [3], ranks=2)


class Counting(Classifier):
    calls = 0

    def training_step(self, batch, batch_idx):
        type(self).calls += 1
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        self.trainer.callback_metrics["calls"] = self.calls


class Annealing(Classifier):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 if self.global_step < 1000 else 0.5)


class Collecting(Classifier):
    def training_step(self, batch, batch_idx):
        self.last = batch_idx
        return self.loss(batch)


REPLAY = ["--accelerator", "recording", "--replay", "on"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_replayed_step_gives_the_same_bits_without_calling_the_module(ranks):
    make = functools.partial(Counting, samples=400)
    replayed, eager = (
        on_ranks(ranks, fit, "dshost", make, devices=ranks, options=options)[0]
        for options in (REPLAY, REPLAY[:2])
    )
    assert replayed["metrics"].pop("calls") < eager["metrics"].pop("calls") / 3
    assert_same_bits(replayed, eager)


@pytest.mark.parametrize(
    ("make", "reason"),
    [(Annealing, "in a replayed step|other weights"), (Collecting, "changes self.last")],
)
def test_a_step_that_a_graph_would_change_is_not_replayed(make, reason):
    with pytest.raises(Raised, match=f"--replay on is not possible.*({reason})"):
        alone(fit, "dshost", make, options=REPLAY)


class OwnAdamW(torch.optim.AdamW):
    pass


class Convolutional(Classifier):
    """It asks for the channels-last format as it is made, or else in a hook."""

    def __init__(self, in_a_hook=False, is_sharded=False, is_own_optimizer=False):
        super().__init__()
        self.in_a_hook, self.is_sharded = in_a_hook, is_sharded
        self.optimizer = OwnAdamW if is_own_optimizer else torch.optim.AdamW
        self.convolution = nn.Conv2d(2, 8, 2, padding=1)
        if not in_a_hook:
            self.to(memory_format=torch.channels_last)

    def on_train_start(self):
        if self.in_a_hook:
            self.to(memory_format=torch.channels_last)

    def forward(self, x):
        maps = self.convolution(x.view(-1, 2, 2, 2))
        assert self.is_sharded or self.trainer.sanity_checking or not maps.is_contiguous()
        return super().forward(maps.mean((2, 3)))

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=0.01, fused=True)

    def on_fit_end(self):
        weight = self.convolution.weight
        assert self.in_a_hook or not weight.is_contiguous()
        assert self.trainer.optimizers[0].state[weight]["exp_avg"].stride() == weight.stride()


@pytest.mark.parametrize(
    ("ranks", "strategy", "making"),
    [
        (1, "auto", {}),
        (1, "auto", {"in_a_hook": True, "is_own_optimizer": True}),
        (2, "ddp", {}),
        (2, "fsdp", {"is_sharded": True}),
        (2, "deepspeed_stage_2", {"is_sharded": True, "in_a_hook": True}),
    ],
)
def test_a_channels_last_model_trains_as_under_lightning(ranks, strategy, making, tmp_path):
    make = functools.partial(Convolutional, **making)
    whole = assert_resumes_exactly(make, tmp_path, [3], ranks, strategy=strategy)
    # Lightning's own DDP goes wrong if a hook changes the format, so this model has it at once.
    theirs = on_ranks(ranks, fit, "lightning", Convolutional, devices=ranks)[0]
    torch.testing.assert_close(whole["weights"], theirs["weights"], rtol=0, atol=1e-5)
    assert_same_bits(load_file(tmp_path / "whole/model.safetensors"), whole["weights"])


def test_a_channels_last_model_goes_on_from_lightnings_checkpoint(tmp_path):
    def saver():
        return [L.callbacks.ModelCheckpoint(tmp_path, "first")]

    alone(fit, "lightning", Convolutional, max_epochs=1, callbacks=saver)
    assert_matches_lightning(Convolutional, ckpt_path=tmp_path / "first.ckpt")


def test_a_channels_last_model_takes_the_weights_of_a_file(tmp_path):
    first = alone(fit, "dshost", Convolutional, run_dir=tmp_path / "first")
    options = ["--init-from", tmp_path / "first/model.safetensors", "--optim.lr", 0]
    second = alone(fit, "dshost", Convolutional, run_dir=tmp_path / "second", options=options)
    assert_same_bits(second["weights"], first["weights"])


def test_a_channels_last_model_is_invariant():
    arguments = {"options": ["--invariant"], "accumulate_grad_batches": 2}
    one, two = (on_ranks(n, fit, "dshost", Convolutional, devices=n, **arguments) for n in (1, 2))
    assert_same_bits(two[0]["weights"], one[0]["weights"])


def test_a_run_resumes_that_has_a_validation_step_but_no_data_for_it(tmp_path):
    class Unvalidated(Classifier):
        val_dataloader = L.LightningModule.val_dataloader

    assert_resumes_exactly(Unvalidated, tmp_path, [3])
