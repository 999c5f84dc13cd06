"""The llama plugin and Muon on two ranks, and llama's generated texts."""

import json

import torch
from launch import CPU, ON_GPU, write_tensor

import test_llama
from test_llama import BF16, LORA, MUON, SGD, TOLERANCES

STEP = ["--global-batch-size=4", "--batch-size=2"]


class TwoRanks(test_llama.Case):
    def assert_matches_one_rank(self, job, strategies, tolerances):
        start = self.fit_alone("start", *job, "--max-steps=0", device=CPU).weights()
        alone = self.fit_alone("single", *job)
        for name in strategies:
            with self.subTest(name):
                run = self.fit_on_two(name, *job, "--plugin", name)
                expected = alone.series("train/loss"), alone.weights()
                self.assert_learns(run, start, *expected, tolerances)

    def test_lora_in_stage_3_matches_one_rank(self):
        job = [*self.pretrained(self.job()), *STEP, *SGD, LORA, BF16]
        self.assert_matches_one_rank(job, ["zero3"], TOLERANCES["bf16"])

    def test_muon_matches_one_rank(self):
        job = [*self.job(), *STEP, MUON, "--optim.lr=0.003"]
        self.assert_matches_one_rank(job, ["ddp", "zero1", "zero3"], TOLERANCES["bf16"])

    def test_muon_resumes_exactly_in_stage_3_and_generates(self):
        job = [*self.job(), *STEP, MUON, BF16, "--optim.lr=0.003", "--plugin=zero3", "--recompute"]
        job += ["--model.val-fraction=0.02", "--limit-val-batches=1", "--model.new-tokens=3"]
        self.fit_on_two("run", *job, "--stop-at-step=2", status=75)
        self.assertEqual(
            self.fit_on_two("run", *job).outcome(), self.fit_on_two("unbroken", *job).outcome()
        )


class Generation(test_llama.Case):
    def texts(self, name, job, *arguments, **options):
        file = self.folder / f"{name}.jsonl"
        self.fit_alone(name, *job, *arguments, "--output", file, command="predict", **options)
        return list(map(json.loads, file.read_text().splitlines()))

    def test_it_generates_what_the_cpu_does(self):
        job = [*self.pretrained(self.job()), "--model.new-tokens=6"]
        data = self.folder / "data"
        write_tensor(data / "predict.tokens", torch.arange(36), torch.int32)
        write_tensor(data / "predict.ends", torch.arange(1, 9).cumsum(0), torch.int64)
        description = json.loads((data / "dataset.json").read_text())
        description["splits"]["predict"] = {"documents": 8, "tokens": 36, "trained_tokens": 28}
        (data / "dataset.json").write_text(json.dumps(description))
        expected = self.texts("cpu", job, device=CPU)
        self.assertGreater(len({row["text"] for row in expected}), 1)
        with self.subTest("fp32"):
            self.assertEqual(self.texts("fp32", job), expected)
        for attention in ("auto", "documents") if ON_GPU else ():
            with self.subTest(attention):
                # Rounding may decide between two tokens, and so change the rest of a text.
                actual = self.texts(attention, job, BF16, "--model.attention", attention)
                same = sum(a == b for a, b in zip(actual, expected, strict=True))
                self.assertGreaterEqual(same, len(expected) // 2, (actual, expected))
