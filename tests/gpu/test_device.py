"""Training on a GPU. With the CPU as the device, these hold their own logic."""

import tempfile
import unittest
from pathlib import Path

import torch
from launch import (
    CPU,
    DEVICE,
    ON_GPU,
    fit,
    fit_on_two_nodes,
    make_images,
    make_tokens,
    matters_most,
)
from networks import Gpt, Mlp, Shape, in_order, train

SHAPE = Shape(layers=2, width=32, heads=2, context=16, vocab=101)
STEPS = 12
SGD = ["--optim.name=sgd", "--optim.lr=0.05", "--optim.momentum=0.5"]
SHARED = ["--devices=2", *(["--cuda.share"] if ON_GPU else [])]


def needs_a_gpu(reason):
    return unittest.skipUnless(ON_GPU, f"only a GPU has {reason}")


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(prefix="dshost-gpu-")
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.tokens = make_tokens(self.folder / "tokens", 200, SHAPE.context, SHAPE.vocab)
        self.images = make_images(self.folder, 200)
        common = ["--global-batch-size=8", "--batch-size=8", f"--max-steps={STEPS}"]
        common += ["--data.shuffle=false", "--log-every=4", "--clip-norm=1"]
        self.gpt = [*SHAPE.flags(self.folder / "tokens"), *common]
        self.mlp = ["fashion_mnist", "--model.data", self.folder, "--sched.name=constant", *common]
        self.mlp += ["--limit-val-batches=2"]

    def fit_alone(self, name, *arguments, **options):
        return fit(self.folder / name, *arguments, **options)

    fit = fit_alone

    def fit_on_two(self, name, *arguments, **options):
        """Over NCCL, on two GPUs if there are two."""
        if ON_GPU and torch.cuda.device_count() == 1:
            return fit_on_two_nodes(self.folder / name, *arguments, **options)
        return self.fit_alone(name, "--devices=2", *arguments, **options)

    def assert_close(self, actual, expected, tolerance=1e-4):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)

    def assert_same_run(self, run, expected):
        self.assert_close(run.weights(), expected.weights())
        self.assert_close(run.series("train/loss"), expected.series("train/loss"))

    def assert_resumes_exactly(self, name, *job):
        job = [*job, "--model.dropout=0.2"]
        self.fit(name, *job, "--stop-at-step=5", status=75)
        resumed = self.fit(name, *job)
        self.assertIn("resuming from", resumed.stderr)
        self.assertEqual(resumed.outcome(), self.fit(name + "-unbroken", *job).outcome())


class OneRank(Case):
    def assert_matches_pytorch(self, network, job, data, precision="fp32", tolerance=1e-4):
        network.load_state_dict(self.fit("initial", *job, "--max-steps=0").weights())
        optimizer = torch.optim.SGD(network.to(DEVICE).parameters(), 0.05, 0.5)
        losses = train(network, optimizer, in_order(data, 8, STEPS), 1, precision)
        run = self.fit("run", *job, *SGD, "--precision", precision, "--loss-scale=1024")
        means = torch.tensor(losses).view(-1, 4).mean(1).tolist()
        self.assert_close(run.series("train/loss"), means, tolerance)
        self.assert_close(run.weights(), dict(network.state_dict()), tolerance)

    @matters_most
    def test_the_mlp_matches_pytorch(self):
        self.assert_matches_pytorch(Mlp(), self.mlp, self.images)

    @matters_most
    def test_the_gpt_matches_pytorch(self):
        self.assert_matches_pytorch(Gpt(SHAPE), self.gpt, self.tokens)

    @matters_most
    def test_bf16_matches_pytorchs_autocast(self):
        self.assert_matches_pytorch(Gpt(SHAPE), self.gpt, self.tokens, "bf16", 2e-3)

    def test_fp16_matches_pytorchs_autocast(self):
        self.assert_matches_pytorch(Gpt(SHAPE), self.gpt, self.tokens, "fp16", 2e-3)

    @needs_a_gpu("kernels to choose from")
    def test_libtorchs_kernels_give_the_same_run_to_rounding(self):
        job = [*self.gpt, *SGD]
        fused = self.fit("fused", *job, "--cuda.kernels=fused")
        self.assert_same_run(fused, self.fit("libtorch", *job, "--cuda.kernels=libtorch"))

    def test_a_run_matches_the_cpus_and_goes_on_there(self):
        job = [*self.gpt, *SGD]
        on_cpu = self.fit("cpu", *job, device=CPU)
        self.assert_same_run(self.fit("device", *job), on_cpu)
        self.fit("moved", *job, "--stop-at-step=5", status=75)
        self.assert_same_run(self.fit("moved", *job, device=CPU), on_cpu)

    @matters_most
    def test_a_resume_is_exact_with_dropout_in_every_precision(self):
        for precision in ("fp32", "bf16", "fp16"):
            with self.subTest(precision):
                self.assert_resumes_exactly(precision, *self.gpt, "--precision", precision)

    def test_neither_waiting_nor_recomputing_changes_a_bit(self):
        job = [*self.gpt, "--model.dropout=0.2"]
        expected = self.fit("plain", *job).outcome()
        self.assertEqual(self.fit("now", *job, "--check-steps=now").outcome(), expected)
        self.assertEqual(self.fit("again", *job, "--recompute").outcome(), expected)

    def test_an_fp16_overflow_is_skipped_and_lowers_the_scale(self):
        run = self.fit("run", *self.gpt, "--precision=fp16", f"--loss-scale={2**30}")
        skipped = run.summary["skipped_steps"]
        self.assertGreater(skipped, 0)
        self.assertEqual(run.series("loss_scale")[-1], 2 ** (30 - skipped))

    def test_a_nan_names_its_step_and_is_never_saved(self):
        job = ["toy", "--data.shuffle=false", "--model.poison=39", "--plugin=ckpt"]
        for every, saved in ((3, [3]), (5, [])):
            run = self.fit(str(every), *job, "--ckpt.every", every, status=1)
            self.assertIn("the loss is not finite in step 5", run.stderr)
            self.assertEqual(run.checkpoints, saved)

    def test_a_signal_saves_a_run_that_resumes_exactly(self):
        job = self.gpt
        self.fit("run", *job, "--plugin=probe", "--probe.action=term", "--probe.step=5", status=75)
        self.assertEqual(self.fit("run", *job).outcome(), self.fit("unbroken", *job).outcome())

    def test_running_out_of_memory_says_what_to_try(self):
        # The logits alone take 3 GB.
        job = [*self.gpt, "--model.vocab=250000", "--global-batch-size=200", "--batch-size=200"]
        if ON_GPU:
            share = (1 << 30) / torch.cuda.get_device_properties(0).total_memory
            run = self.fit("run", *job, f"--cuda.memory-fraction={share:f}", status=1)
        else:
            run = self.fit("run", *job, status=1, wrapper=["prlimit", f"--data={2 << 30}"])
        self.assertIn("memory", run.stderr)
        self.assertIn("Try a smaller --batch-size with --accumulate", run.stderr)

    def test_only_steps_that_make_a_row_are_waited_for(self):
        self.assertIn("waited for the device after 3 steps", self.fit("run", *self.gpt).log)

    @needs_a_gpu("a sync debug mode")
    def test_an_ordinary_step_does_not_synchronise(self):
        watch = ["--plugin=sync_debug", "--sync_debug.first=3", f"--sync_debug.last={STEPS - 1}"]
        watch += ["--log-every=100", "--replay=off"]
        self.fit("mlp", *self.mlp, *watch)
        self.fit("gpt", *self.gpt, *watch, "--precision=bf16", "--batch-size=4")
        self.fit("fp16", *self.gpt, *watch, "--precision=fp16", "--non-finite=skip")
        # This model reads a count from the device, which the watch must catch.
        self.assertIn("synchronizing", self.fit("toy", "toy", *watch, status=1).stderr)


class TwoRanks:
    """Tests for each way in which ranks can talk. Their `fit` takes two ranks."""

    def assert_matches_one_rank(self, *strategies):
        job = [*self.gpt, *SGD, "--batch-size=3"]
        expected = self.fit_alone("single", *job)
        for strategy in strategies:
            with self.subTest(strategy):
                run = self.fit(strategy, *job, "--plugin", *strategy.split())
                self.assert_same_run(run, expected)

    def test_ddp_and_the_first_two_stages_match_one_rank(self):
        self.assert_matches_one_rank("ddp", "zero1", "zero2")

    def test_stage_3_and_offloading_match_one_rank(self):
        self.assert_matches_one_rank("zero3", "zero3 --sharded.offload")

    def test_a_resume_is_exact_under_ddp(self):
        self.assert_resumes_exactly("ddp", *self.gpt, "--plugin=ddp")

    def test_a_resume_is_exact_in_stage_3(self):
        self.assert_resumes_exactly("zero3", *self.gpt, "--plugin=zero3", "--precision=bf16")

    def test_buffers_and_rarely_used_weights_match_one_rank(self):
        job = ["toy", "--model.extras", "--model.norm=sync", "--global-batch-size=8", *SGD]
        job += ["--max-steps=20"]
        expected = self.fit_alone("single", *job).summary["metrics"]
        self.assert_close(self.fit("ddp", *job, "--plugin=ddp").summary["metrics"], expected)

    def test_a_rank_that_hangs_ends_the_job_and_nothing_later_is_saved(self):
        job = [*self.gpt, "--plugin=ddp", "--plugin=ckpt", "--ckpt.every=4", "--timeout=20"]
        job += ["--plugin=host_fault", *self.hang, "--host_fault.rank=1"]
        run = self.fit("run", *job, "--host_fault.step=6", status=1)
        self.assertEqual(run.checkpoints, [4])


class OverGloo(TwoRanks, Case):
    hang = ("--host_fault.how=freeze",)

    def fit(self, name, *arguments, **options):
        return self.fit_alone(name, *SHARED, *arguments, **options)


@unittest.skipUnless(ON_GPU, "only a GPU has NCCL")
class OverNccl(TwoRanks, Case):
    # Only its own node could end a rank that is frozen.
    hang = ("--host_fault.how=dawdle", "--host_fault.seconds=25")

    def fit(self, name, *arguments, **options):
        return self.fit_on_two(name, *arguments, **options)

    def test_an_ordinary_step_does_not_synchronise(self):
        watch = ["--plugin=sync_debug", "--sync_debug.first=3", f"--sync_debug.last={STEPS - 1}"]
        watch += ["--log-every=100", "--replay=off"]
        for name in ("ddp", "zero2", "zero3"):
            with self.subTest(name):
                self.fit(name, *self.gpt, *watch, "--plugin", name)
