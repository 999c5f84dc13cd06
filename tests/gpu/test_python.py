"""Python models in processes of their own. As a script, this trains one and saves its weights."""

import importlib.util
import json
import subprocess
import sys
import unittest

import test_device
import torch
from launch import CPU, DEVICE, FAST, HERE, ON_GPU, PYTHON, Run, time_limit
from test_device import SHARED

from test_replay import replayed_steps


@unittest.skipUnless(importlib.util.find_spec("lightning"), "Lightning is not installed")
@time_limit(300)  # the first may have to compile the bridge
class Case(test_device.Case):
    pass


class Script(Case):
    def train(self, *options, status=0, cpu=CPU, **arguments):
        arguments["options"] = [*(["--cuda.kernels=fused"] if ON_GPU else cpu), *options]
        result = subprocess.run(
            [*PYTHON, __file__, json.dumps(arguments)],
            cwd=self.folder,
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode, status, result.stderr)
        return torch.load(self.folder / "weights.pt") if status == 0 else None

    def test_it_resumes_exactly_in_16_bits(self):
        arguments = {"precision": "16-mixed" if ON_GPU else "bf16-mixed"}
        self.train("--stop-at-step=5", status=75, run_dir="run", **arguments)
        self.assert_close(self.train(run_dir="run", **arguments), self.train(**arguments), 0)

    def test_a_replayed_step_gives_the_same_bits(self):
        cpu = ["--accelerator=recording"]
        replayed = self.train("--replay=on", cpu=cpu, run_dir="run")
        self.assertGreater(replayed_steps(Run(self.folder / "run", "")), 8)
        self.assert_close(replayed, self.train(cpu=cpu), 0)


class CommandLine(Case):
    def fit(self, name, *arguments, **options):
        model = f"{HERE}/python_models.py:plain"
        return self.fit_alone(name, model, *arguments, device=FAST if ON_GPU else CPU, **options)

    def test_ranks_that_share_the_gpu_give_the_bits_of_one(self):
        job = ["--invariant", "--accumulate=2", "--clip-norm=1", "--precision=bf16"]
        expected = self.fit("single", *job).outcome()
        self.assertEqual(self.fit("ddp", *job, *SHARED).outcome(), expected)

    def test_ranks_that_share_the_gpu_shard_and_predict(self):
        run = self.fit("run", *SHARED, "--plugin=zero3", "--max-epochs=4")
        self.assertLess(run.series("val/loss")[-1], run.series("val/loss")[0])
        self.fit("run", command="predict")
        self.assertTrue((run.directory / "predict/predictions.safetensors").exists())


def train(arguments):
    import lightning
    from torch import nn

    import dshost

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 3))

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    lightning.seed_everything(0)
    inputs, model = torch.randn(160, 8), Module()
    data = torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))
    loaders = [torch.utils.data.DataLoader(data, 8, shuffle=each) for each in (True, False)]
    trainer = dshost.Trainer(accelerator=DEVICE, devices=1, max_epochs=2, **arguments)
    trainer.fit(model, *loaders)
    torch.save(dict(model.state_dict()), "weights.pt")


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
