"""Callbacks, commands and checks that handle a GPU's tensors."""

import json
import re
import subprocess

import torch
from launch import CPU, ON_DEVICE, ON_GPU, PREFIX, environment
from test_device import SGD, SHARED, STEPS, Case, needs_a_gpu

from test_replay import OFF, ON, replayed_steps

REPLAYING = [*ON_DEVICE, ON] if ON_GPU else ["--accelerator=recording", "--recording.fused", ON]


def dshost(*words):
    result = subprocess.run(
        [str(word) for word in (PREFIX / "bin/dshost", *words)],
        env=environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        raise AssertionError(f"status {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


class Invariant(Case):
    def job(self):
        return [*self.gpt, "--invariant", "--batch-size=3", "--model.dropout=0.2"]

    def test_two_ranks_give_the_bits_of_one(self):
        job = [*self.job(), "--precision=bf16"]
        expected = self.fit("single", *job).outcome()
        for name in ("ddp", "zero3"):
            with self.subTest(name):
                self.assertEqual(self.fit_on_two(name, *job, "--plugin", name).outcome(), expected)

    def test_a_run_goes_on_with_ranks_that_share_the_gpu(self):
        expected = self.fit("single", *self.job()).outcome()
        self.fit("run", *self.job(), "--stop-at-step=5", status=75)
        self.assertEqual(
            self.fit("run", *self.job(), *SHARED, "--plugin=zero2").outcome(), expected
        )

    def test_bad_data_is_told_from_a_faulty_device(self):
        job = ["toy", "--data.shuffle=false", "--model.poison=39", "--recheck=on"]
        self.assertRegex(self.fit("run", *job, status=1).stderr, r"sample.* 39\b")


class Callbacks(Case):
    def test_an_average_is_the_cpus(self):
        job = [*self.gpt, *SGD, "--plugin=ema", "--ema.decay=0.7"]
        expected = self.fit("cpu", *job, device=CPU)
        with self.subTest("alone"):
            self.assert_same_run(self.fit("alone", *job), expected)
        with self.subTest("offloaded"):
            run = self.fit("offloaded", *job, "--plugin=zero3", "--sharded.offload")
            self.assert_same_run(run, expected)

    def test_a_replayed_average_resumes_exactly(self):
        # Each validation puts the average in place of the weights and their 16-bit copies.
        job = [*self.mlp, "--plugin=ema", "--ema.decay=0.7", "--precision=bf16", "--max-steps=24"]
        job += ["--val-every=10", "--model.dropout=0.2"]
        expected = self.fit("eager", *job, OFF, device=REPLAYING).outcome()
        self.fit("run", *job, "--stop-at-step=7", status=75, device=REPLAYING)
        run = self.fit("run", *job, device=REPLAYING)
        self.assertGreater(replayed_steps(run), 4)
        self.assertEqual(run.outcome(), expected)
        rarely = self.fit("rarely", *job, "--val-every=100", device=REPLAYING)
        self.assertEqual(rarely.summary["weights_hash"], expected[0])

    def test_a_profile_has_every_phase_and_changes_no_bit(self):
        run = self.fit("run", *self.gpt, "--plugin=profile")
        self.assertEqual(run.outcome(), self.fit("plain", *self.gpt).outcome())
        seconds = json.loads((run.directory / "profile/rank-0.json").read_text())["seconds"]
        for phase in ("forward", "backward", "update"):
            self.assertGreater(seconds[phase], 0, phase)

    @needs_a_gpu("a known peak")
    def test_progress_shows_the_mfu(self):
        if not re.search("A100|L40S|H[12]00|B200", torch.cuda.get_device_name()):
            self.skipTest("dshost does not know this GPU's peak")
        job = [*self.gpt, "--precision=bf16", "--max-steps=60", "--progress.every=0"]
        self.assertIn("MFU", self.fit("run", *job).stderr)


class Commands(Case):
    def test_evaluations_agree_with_the_cpus(self):
        trained = self.fit("run", *self.mlp).directory
        job = [*self.mlp, "--init-from", trained / "model.safetensors"]
        for command in ("validate", "test"):
            with self.subTest(command):
                actual = self.fit(command, *job, command=command)
                expected = self.fit(f"{command}-cpu", *job, command=command, device=CPU)
                self.assert_close(actual.summary["metrics"], expected.summary["metrics"])

    def predictions(self, fit, name, *job, **options):
        file = self.folder / f"{name}.jsonl"
        fit(name, *job, "--output", file, command="predict", **options)
        return list(map(json.loads, file.read_text().splitlines()))

    def test_a_packed_run_predicts_alike_everywhere(self):
        run = self.fit("run", *self.mlp)
        self.assertIn("finished", dshost("status", run.directory))
        dshost("ckpt", "verify", run.directory)
        dshost("pack", run.directory, "-o", self.folder / "packed")
        job = [self.folder / "packed", "--model.data", self.folder]
        expected = self.predictions(self.fit, "cpu", *job, device=CPU)
        self.assertEqual(len(expected), 200)
        for name, fit in (("alone", self.fit), ("two", self.fit_on_two)):
            with self.subTest(name):
                self.assert_close(self.predictions(fit, name, *job), expected)

    def test_a_run_starts_from_the_weights_of_another(self):
        first = self.fit("first", *self.gpt).directory / "checkpoints" / f"step-{STEPS:08}"
        job = [*self.gpt, *SGD, "--init-from", first]
        expected = self.fit("cpu", *job, device=CPU)
        for strategy in ("single", "zero3"):
            with self.subTest(strategy):
                self.assert_same_run(self.fit(strategy, *job, "--plugin", strategy), expected)

    def test_a_run_that_is_killed_while_it_saves_resumes_exactly(self):
        job = [*self.gpt, "--precision=bf16", "--model.dropout=0.2", "--max-steps=30"]
        job += ["--ckpt.every=3"]
        kill = ["--plugin=host_fault", "--host_fault.how=kill", "--host_fault.step=19"]
        self.assertTrue(self.fit("run", *job, *kill, status=1).checkpoints)
        resumed = self.fit("run", *job)
        self.assertIn("resuming from", resumed.stderr)
        self.assertEqual(resumed.outcome(), self.fit("unbroken", *job).outcome())

    def test_a_step_is_rerun(self):
        run = self.fit("run", *self.gpt, "--ckpt.every=4", "--log-every=1", "--model.dropout=0.2")
        loss = re.search(r"^loss: (\S+)", dshost("rerun", run.directory, 7), re.MULTILINE)[1]
        self.assertAlmostEqual(float(loss), run.series("train/loss")[6], 6)

    def test_a_plugin_is_checked(self):
        checks = ["--only=repeat", "--only=resume", "--only=resume-ranks"]
        device = ["--accelerator=cuda", "--cuda.share"] if ON_GPU else CPU
        self.assertIn("3 passed", dshost("check", "ema", *checks, *device))
