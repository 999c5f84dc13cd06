"""Lightning projects reach Lightning's weights on the fused kernels, and resume bit for bit."""

import importlib.util
import unittest

import torch
import trainers
from launch import ON_GPU, Run, matters_most
from test_device import needs_a_gpu
from trainers import LIBTORCH, on_two_ranks


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return unittest.skipIf(missing, f"{' and '.join(missing)} must be installed")


@matters_most
class Zoo(trainers.Case):
    @needs("timm")
    def test_a_resnet_fed_by_workers(self):
        # It magnifies rounding, so it gets only a few steps.
        self.check("timm_classifier", limit_train_batches=4, tolerance=0.02)

    @needs("transformers")
    def test_bert_with_accumulation_and_clipping(self):
        self.check("bert_classifier")
        self.check("bert_classifier", precision="bf16-mixed", tolerance=0.25)

    @needs("pytorch_lightning")
    def test_a_packed_lstm_a_gan_and_torchmetrics(self):
        for name in ("packed_lstm", "gan", "imbalanced_metrics"):
            self.check(name)

    def test_tied_weights_custom_gradients_and_thawing(self):
        for name in ("tied_transformer", "custom_autograd", "finetune_backbone"):
            self.check(name)

    def test_a_teacher_several_loaders_sparse_gradients_and_lbfgs(self):
        for name in ("mean_teacher", "pseudo_labels", "sparse_recommender"):
            self.check(name)
        self.check("lbfgs_ridge", *LIBTORCH, tolerance=1e-6)


@matters_most
class Features(trainers.Case):
    def test_every_precision_with_clipping(self):
        for precision in trainers.TOLERANCES:
            if ON_GPU or precision != "16-mixed":
                self.check("plain", precision=precision, gradient_clip_val=1.0)
        self.check("with_a_fused_optimizer", precision="16-mixed" if ON_GPU else "32-true")

    def test_a_gradient_penalty_and_activation_checkpointing(self):
        for name in ("penalised", "checkpointed"):
            self.check(name)
            self.check(name, precision="bf16-mixed")
        self.check("plain", "--recompute")

    def test_a_compiled_module(self):
        self.check("compiled", limit_val_batches=0, precision="bf16-mixed")

    def test_channels_last_pinned_batches_and_a_sharded_lstm(self):
        self.check("convolutional")
        self.check("pinned_by_workers")
        self.check("recurrent", strategy="fsdp")
        self.check("plain", strategy="fsdp_cpu_offload", gradient_clip_val=1.0)

    @needs("peft")
    def test_lora_on_a_llama(self):
        self.check("lora", precision="bf16-mixed")
        self.check("lora", precision="bf16-mixed", strategy="fsdp")

    def test_evaluations_and_checkpoints_agree_with_lightnings(self):
        from lightning.pytorch.callbacks import ModelCheckpoint

        def saver():
            folder = self.folder / "saved"
            return [ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=8)]

        ours = self.train("plain", run="run", callbacks=saver())
        theirs = self.train("plain", ckpt_path=self.folder / "saved/step=24.ckpt")
        with self.subTest("Lightning loads the checkpoint"):
            self.assert_close(theirs.weights, ours.weights, 0)
        for call, split in (("validate", "val"), ("test", "test"), ("predict", "predict")):
            with self.subTest(call):
                actual, expected = (
                    getattr(each.trainer, call)(each.model, each.loaders[split])
                    for each in (ours, theirs)
                )
                self.assert_close(actual, expected)
        with self.subTest("dshost resumes from it exactly"):
            file = self.folder / "saved/step=8.ckpt"
            self.assert_same_bits(
                self.train("plain", run="again", ckpt_path=file), self.train("plain", run="whole")
            )
        with self.subTest("the process is left as it was"):
            self.assertFalse(torch.are_deterministic_algorithms_enabled())
            if ON_GPU:
                self.assertEqual(torch.cuda.current_stream(), torch.cuda.default_stream())

    @needs_a_gpu("operations that cannot be repeated")
    def test_an_inexact_run_says_why(self):
        for name, making, cause in (
            ("adaptively_pooled", {}, "adaptive_avg_pool2d_backward_cuda"),
            ("recurrent", {"dropout": 0.2}, "cuDNN's dropout in stem.lstm"),
        ):
            with self.subTest(name):
                self.train(name, run=name, making=making)
                summary = Run(self.folder / name, "").summary
                self.assertEqual(summary["inexact_because_of"], [cause])


@matters_most
class TwoRanks(trainers.OverNccl):
    @on_two_ranks
    def test_ddp(self):
        self.check("plain", precision="16-mixed" if ON_GPU else "32-true", gradient_clip_val=1.0)
        self.check("gan")
        self.check("imbalanced_metrics")

    @on_two_ranks
    def test_batch_norm_and_a_teacher_under_ddp(self):
        self.check("convolutional", sync_batchnorm=ON_GPU)
        self.check("mean_teacher")

    @on_two_ranks
    def test_sharding(self):
        self.check("plain", strategy="fsdp", precision="bf16-mixed", gradient_clip_val=1.0)
        self.check("recurrent", strategy="deepspeed_stage_2")
        self.check("convolutional", strategy="deepspeed_stage_3_offload")
