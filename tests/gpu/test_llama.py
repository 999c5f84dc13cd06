"""The llama plugin on a GPU. Without one, `recording` runs the fused kernels and replays steps."""

import random

import test_device
import torch
from launch import CPU, DEVICE, FAST, ON_GPU, fit, matters_most
from llama_files import LlamaShape, write_documents
from llama_network import Llama
from networks import in_order, train

from test_replay import OFF, ON, replayed_steps

TINY = LlamaShape(2, 32, 4, 2, 48, 101, lengths=(11, 6, 3))
# Large enough for sums that atomics would put in any order.
LARGER = LlamaShape(2, 256, 4, 2, 512, 1001, lengths=(300, 150, 62)) if ON_GPU else TINY
WINDOW = {"model_type": "mistral", "sliding_window": 3}
RECORDING = ["--accelerator=recording", "--recording.fused", "--check-steps=late"]
FASTEST = "--model.attention=" + ("flash" if ON_GPU else "masked")
BF16, MUON, LORA = "--precision=bf16", "--optim.name=muon", "--model.lora-rank=4"
RATE, STEPS = 0.05, 3
SGD = ["--optim.name=sgd", f"--optim.lr={RATE}"]
# Of each step's loss, and of each tensor's change relative to its size.
TOLERANCES = {"fp32": (1e-4, 2e-3), "bf16": (0.015, 0.08)}
needs_flash = test_device.needs_a_gpu("flash attention for documents of unequal lengths")


class Case(test_device.Case):
    def fit(self, name, *arguments, device=FAST if ON_GPU else RECORDING, **options):
        return fit(self.folder / name, *arguments, device=device, **options)

    def job(self, shape=TINY, **settings):
        """Rows with unequal numbers of documents, and with padding."""
        model, data = self.folder / "model", self.folder / "data"
        # With the usual small weights, attention would hardly show in the loss.
        shape.write_model(model, initializer_range=shape.width**-0.5, **settings)
        choice = random.Random(0)
        lengths = [choice.randint(2, shape.context * 3 // 4) for _ in range(400)]
        write_documents(data, lengths, shape.vocab)
        job = [*shape.flags(model, data), "--limit-val-batches=0", "--precision=fp32"]
        return [*job, f"--batch-size={8 if ON_GPU else 2}", f"--max-steps={STEPS}", "--log-every=1"]

    def pretrained(self, job):
        """The same job, from a folder with weights in bf16."""
        run = self.fit("base", *job, "--max-steps=0", "--model.save-as=bf16", device=CPU)
        return [*job, "--model.from", run.directory / "hf"]

    def assert_learns(self, run, start, losses, weights, tolerances):
        self.assert_close(run.series("train/loss"), losses, tolerances[0])
        for name, actual in run.weights().items():
            expected = weights[name].cpu()
            if not expected.is_floating_point():
                self.assertEqual(actual.tolist(), expected.tolist(), name)
                continue
            error = (actual - expected).norm() / (expected - start[name]).norm()
            self.assertLess(error.item(), tolerances[1], name)

    def assert_matches_the_cpu(self, job, attention, precisions, tolerances=TOLERANCES):
        plain = [*job, "--model.attention=documents"]
        start = self.fit("start", *plain, "--max-steps=0", device=CPU).weights()
        on_cpu = self.fit("cpu", *plain, device=CPU)
        expected = start, on_cpu.series("train/loss"), on_cpu.weights()
        for precision in precisions:
            with self.subTest(precision):
                flags = "--model.attention", attention, "--precision", precision
                run = self.fit(precision, *job, *flags, OFF)
                self.assert_learns(run, *expected, tolerances[precision])


class MatchesTheCpu(Case):
    def test_documents(self):
        self.assert_matches_the_cpu([*self.job(), *SGD], "documents", ["fp32", "bf16"])

    def test_documents_in_a_window(self):
        self.assert_matches_the_cpu([*self.job(**WINDOW), *SGD], "documents", ["fp32", "bf16"])

    def test_masked(self):
        self.assert_matches_the_cpu([*self.job(), *SGD], "masked", ["fp32", "bf16"])

    def test_masked_in_a_window(self):
        self.assert_matches_the_cpu([*self.job(**WINDOW), *SGD], "masked", ["fp32", "bf16"])

    @matters_most
    @needs_flash
    def test_flash(self):
        self.assert_matches_the_cpu([*self.job(), *SGD], "flash", ["bf16"])

    @matters_most
    @needs_flash
    def test_flash_in_a_window(self):
        self.assert_matches_the_cpu([*self.job(**WINDOW), *SGD], "flash", ["bf16"])

    def test_lora_on_frozen_16_bit_weights(self):
        job = [*self.pretrained(self.job()), *SGD, LORA]
        self.assert_matches_the_cpu(job, "auto", ["fp32", "bf16"])

    def test_muon(self):
        # Its orthogonalisation runs in bf16, whatever the precision.
        job = [*self.job(), MUON, "--optim.lr=0.003"]
        self.assert_matches_the_cpu(job, "masked", ["fp32"], {"fp32": TOLERANCES["bf16"]})


class LargeLogits(Case):
    @test_device.needs_a_gpu("the memory for 2 GiB of logits")
    def test_chunks_give_the_gradient_of_the_whole(self):
        shape = LlamaShape(1, 32, 4, 2, 48, 300000, lengths=(512,))
        job = [*self.job(shape), *SGD, BF16]
        start = self.fit("start", *job, "--max-steps=0", device=CPU).weights()
        whole = self.fit("whole", *job, "--batch-size=4", "--accumulate=2")
        expected = start, whole.series("train/loss"), whole.weights()
        self.assert_learns(self.fit("chunks", *job), *expected, TOLERANCES["bf16"])


class MatchesPyTorch(Case):
    @matters_most
    def test_the_benchmarks_peer_does_the_same_work(self):
        model, data = self.folder / "model", self.folder / "data"
        TINY.write_model(model, initializer_range=TINY.width**-0.5)
        batches = in_order(TINY.write_rows(data, 2 * STEPS), 2, STEPS)
        job = [*TINY.flags(model, data), *SGD, "--data.shuffle=false", "--limit-val-batches=0"]
        job += ["--batch-size=2", f"--max-steps={STEPS}", "--log-every=1", OFF]
        start = self.fit("start", *job, "--max-steps=0", device=CPU).weights()
        for precision, tolerances in TOLERANCES.items():
            with self.subTest(precision):
                network = Llama(TINY)
                network.load_state_dict(start)
                optimizer = torch.optim.SGD(network.to(DEVICE).parameters(), RATE)
                losses = train(network, optimizer, batches, 1, precision)
                run = self.fit(precision, *job, "--precision", precision)
                self.assert_learns(run, start, losses, network.state_dict(), tolerances)
                self.assertAlmostEqual(run.series("flops")[0], 2 * TINY.flops_per_sample(), 0)


class ResumedAndReplayed(Case):
    def assert_no_bit_changes(self, *job):
        job = [*job, "--max-steps=14", "--log-every=4", "--optim.lr=0.001", "--sched.name=cosine"]
        job += ["--model.val-fraction=0.02", "--limit-val-batches=1", "--val-every=10"]
        job += ["--model.samples=1", "--model.new-tokens=2", "--sanity-batches=0"]
        expected = self.fit("eager", *job, OFF, "--check-steps=now").outcome()
        self.fit("run", *job, ON, "--stop-at-step=2", status=75)
        run = self.fit("run", *job, ON)
        self.assertIn("resuming from", run.stderr)
        self.assertGreaterEqual(replayed_steps(run), 4)
        self.assertEqual(run.outcome(), expected)
        self.assertTrue(run.summary["exact"])

    @matters_most
    def test_bf16(self):
        self.assert_no_bit_changes(*self.job(LARGER), BF16, FASTEST)

    def test_a_window_and_dropout_in_the_attention(self):
        job = self.job(LARGER, **WINDOW, attention_dropout=0.1)
        self.assert_no_bit_changes(*job, BF16, FASTEST)

    def test_masked_in_fp32(self):
        self.assert_no_bit_changes(*self.job(LARGER), "--model.attention=masked")

    def test_lora_with_dropout(self):
        job = [*self.pretrained(self.job(LARGER)), LORA, "--model.lora-dropout=0.1"]
        self.assert_no_bit_changes(*job, BF16, FASTEST)

    def test_muon(self):
        self.assert_no_bit_changes(*self.job(LARGER), MUON, BF16, FASTEST)
