"""Replayed CUDA graphs. tests/e2e/test_replay.py holds the same logic on the CPU."""

import os
import re
import subprocess
import unittest

import torch
from launch import HERE, ON_GPU, PYTHON, fit_on_two_nodes, make_tokens, matters_most, time_limit
from networks import Shape
from test_device import Case

ON, OFF = "--replay=on", "--replay=off"
# Each epoch has 25 steps of 8 samples and one of 4. Every fifth step has no weight.
FROZEN = ["frozen", "--model.gap-every=5", "--sched.name=cosine", "--sched.warmup=3"]
FROZEN += ["--clip-norm=1.2", "--log-every=7", "--val-every=11", "--plugin=ckpt", "--ckpt.every=9"]
# Large enough for cuDNN's attention, and for sums that atomics would put in any order.
LARGER = Shape(layers=2, width=256, heads=4, context=512, vocab=1001)


def replayed_steps(run):
    return sum(map(int, re.findall(r"replayed (\d+) of", run.log)))


@unittest.skipUnless(ON_GPU, "only a GPU has graphs")
class ReplayCase(Case):
    def assert_replay_changes_no_bit(self, *job):
        expected = self.fit("eager", *job, OFF, "--check-steps=now").outcome()
        self.fit("run", *job, ON, "--stop-at-step=8", status=75)
        run = self.fit("run", *job, ON)
        self.assertGreaterEqual(replayed_steps(run), 8)
        self.assertEqual(run.outcome(), expected)
        self.assertTrue(run.summary["exact"])
        return run

    def larger_gpt(self):
        make_tokens(self.folder / "more", 100, LARGER.context, LARGER.vocab)
        job = [*LARGER.flags(self.folder / "more"), "--batch-size=8", "--max-steps=24"]
        return [*job, "--sched.name=cosine", "--model.val-fraction=0.05", "--log-every=5"]


@matters_most
class OneRank(ReplayCase):
    def test_a_schedule_dropout_clipping_gaps_and_a_short_batch(self):
        run = self.assert_replay_changes_no_bit(*FROZEN)
        self.assertEqual(run.summary["skipped_steps"], 10)

    def test_accumulation_sgd_skipped_steps_and_two_shapes(self):
        job = [*FROZEN, "--batch-size=4", "--optim.name=sgd", "--optim.momentum=0.9"]
        job += ["--model.nan-every=4", "--non-finite=skip", "--model.shapes=2"]
        self.assert_replay_changes_no_bit(*job)

    def test_fp16_with_a_scale_that_keeps_changing(self):
        job = [*FROZEN, "--precision=fp16", "--loss-scale=16384", "--loss-scale-window=2"]
        # The scale rises and falls in a cycle, and every seventh step has the same one.
        run = self.assert_replay_changes_no_bit(*job, "--log-every=3")
        self.assertGreater(len(set(run.series("loss_scale"))), 1)

    def test_a_gpt_in_bf16(self):
        self.assert_replay_changes_no_bit(*self.larger_gpt(), "--precision=bf16")

    def test_a_gpt_in_bf16_with_dropout_in_its_attention(self):
        job = [*self.larger_gpt(), "--precision=bf16", "--model.dropout=0.1", "--accumulate=2"]
        self.assert_replay_changes_no_bit(*job, "--batch-size=4")

    def test_a_gpt_in_fp32_on_libtorchs_kernels(self):
        job = [*self.larger_gpt(), "--model.dropout=0.1", "--cuda.kernels=libtorch"]
        self.assert_replay_changes_no_bit(*job)

    def test_convolutions(self):
        self.assert_replay_changes_no_bit(*self.mlp, "--model.arch=cnn", "--max-steps=24")

    def test_a_run_without_determinism_is_replayed_and_said_to_be_inexact(self):
        job = [*self.larger_gpt(), "--precision=bf16", "--cuda.deterministic=false"]
        run = self.fit("run", *job, ON)
        self.assertGreater(replayed_steps(run), 8)
        self.assertEqual(run.summary["inexact_because_of"], ["--cuda.deterministic=false"])

    def test_a_signal_saves_a_replayed_run(self):
        signal = ["--plugin=probe", "--probe.action=term", "--probe.step=13"]
        self.assertGreater(replayed_steps(self.fit("run", *FROZEN, ON, *signal, status=75)), 0)
        expected = self.fit("eager", *FROZEN, OFF).outcome()
        self.assertEqual(self.fit("run", *FROZEN, ON).outcome(), expected)

    def test_it_needs_no_option(self):
        run = self.fit("run", *self.larger_gpt(), "--precision=bf16", device=[])
        self.assertGreater(replayed_steps(run), 8)
        self.assertIn("fused kernels", run.log)


class Fallback(ReplayCase):
    def assert_goes_on_eagerly(self, reason, *job):
        run = self.fit("auto", *job)
        self.assertRegex(run.stderr, "steps run eagerly from here on, since .*" + reason)
        self.assertEqual(run.outcome(), self.fit("eager", *job, OFF).outcome())

    @matters_most
    def test_a_frozen_number(self):
        self.assert_goes_on_eagerly("aten::mul", "frozen", "--model.fault=anneal")

    def test_a_frozen_branch(self):
        self.assert_goes_on_eagerly("in a replayed step", "frozen", "--model.fault=later")

    @matters_most
    def test_a_capture_that_fails_leaves_dropout_working(self):
        self.assert_goes_on_eagerly("waits for the GPU", "frozen", "--model.fault=read")

    def test_a_capture_that_fails_during_backward(self):
        self.assert_goes_on_eagerly("waits for the GPU", "frozen", "--model.fault=read-in-backward")

    def test_a_step_that_nearly_fills_the_memory(self):
        # The logits take 1 GiB, and LibTorch's cross-entropy two more.
        job = [*self.gpt, "--model.vocab=262144", "--global-batch-size=64", "--batch-size=64"]
        share = (5 << 30) / torch.cuda.get_device_properties(0).total_memory
        job += [f"--cuda.memory-fraction={share:f}", "--cuda.kernels=libtorch"]
        self.assert_goes_on_eagerly("a graph needs", *job)


class Exported(ReplayCase):
    @matters_most
    @time_limit(400)
    def test_an_exported_model_is_replayed(self):
        model, data = self.folder / "model.pt2", self.folder / "data"
        words = [*PYTHON, "-m", "dshost.export", f"{HERE}/networks.py:for_export", "-o", model]
        subprocess.run(
            [*words, "--data", data, "--device=cuda"],
            env=os.environ | {"AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL": "O0"},
            check=True,
        )
        job = [model, "--model.data", data, "--max-steps=24", "--log-every=5", "--clip-norm=1"]
        run = self.assert_replay_changes_no_bit(*job, "--sched.name=cosine")
        self.assertLess(run.series("train/loss")[-1], run.series("train/loss")[0])


@time_limit(200)
class OverNccl(ReplayCase):
    """Two ranks that NCCL takes for two hosts, so that one GPU is enough."""

    def fit(self, name, *arguments, **options):
        return fit_on_two_nodes(self.folder / name, "--plugin=ddp", *arguments, **options)

    @matters_most
    def test_replayed_sums_change_no_bit(self):
        self.assert_replay_changes_no_bit(*FROZEN, "--batch-size=2", "--ddp.bucket-mb=0.0001")

    def test_a_failed_capture_ends_the_job_with_its_cause(self):
        job = ["frozen", "--model.fault=read-in-backward", "--ddp.bucket-mb=0.0001"]
        self.assertIn("waits for the GPU", self.fit("run", *job, ON, status=1).stderr)

    def test_a_rank_that_hangs_is_found(self):
        job = ["frozen", "--plugin=ckpt", "--ckpt.every=9", "--timeout=25", "--plugin=host_fault"]
        job += ["--host_fault.how=dawdle", "--host_fault.seconds=30", "--host_fault.rank=1"]
        run = self.fit("run", *job, "--host_fault.step=12", ON, status=1)
        self.assertIn("did not end within --timeout", run.stderr)
        self.assertEqual(run.checkpoints, [9])
