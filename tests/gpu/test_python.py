"""A LightningModule under dshost.Trainer. As a script, this trains one and saves its weights."""

import importlib.util
import json
import os
import subprocess
import sys
import unittest

import test_device
import torch
from launch import CPU, DEVICE, ON_GPU, PREFIX, PYTHON, Run, environment, time_limit

from test_replay import replayed_steps


@unittest.skipUnless(importlib.util.find_spec("lightning"), "Lightning is not installed")
@time_limit(300)  # the first may have to compile the bridge
class Trainer(test_device.Case):
    def train(self, package="dshost", *options, status=0, cpu=CPU, **arguments):
        if package == "dshost":
            arguments["options"] = [*([] if ON_GPU else cpu), *map(str, options)]
        result = subprocess.run(
            [*PYTHON, __file__, package, json.dumps(arguments)],
            cwd=self.folder,
            env=environment()
            | {"PATH": f"{PREFIX / 'bin'}:{os.environ['PATH']}", "DSHOST_TEST_DEVICE": DEVICE},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode, status, result.stderr)
        return torch.load(self.folder / "weights.pt") if status == 0 else None

    def test_it_reaches_lightnings_weights(self):
        self.assert_close(self.train(), self.train("lightning"))

    def test_it_resumes_exactly_in_16_bits(self):
        arguments = {"precision": "16-mixed" if ON_GPU else "bf16-mixed"}
        self.train("dshost", "--stop-at-step=5", status=75, run_dir="run", **arguments)
        self.assert_close(self.train(run_dir="run", **arguments), self.train(**arguments), 0)

    def test_sharding_changes_nothing(self):
        self.assert_close(self.train(strategy="fsdp"), self.train())

    def test_a_replayed_step_gives_the_same_bits(self):
        cpu = ["--accelerator=recording"]
        replayed = self.train("dshost", "--replay=on", cpu=cpu, run_dir="run")
        self.assertGreater(replayed_steps(Run(self.folder / "run", "")), 8)
        self.assert_close(replayed, self.train(cpu=cpu), 0)


def train(package, arguments):
    import lightning
    from torch import nn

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
    trainer = importlib.import_module(package).Trainer
    if package == "lightning":
        arguments["plugins"] = [lightning.pytorch.plugins.environments.LightningEnvironment()]
    trainer(accelerator=DEVICE, devices=1, max_epochs=2, **arguments).fit(model, *loaders)
    torch.save(dict(model.state_dict()), "weights.pt")


if __name__ == "__main__":
    train(sys.argv[1], json.loads(sys.argv[2]))
