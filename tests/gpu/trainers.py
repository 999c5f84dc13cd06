"""Trains Lightning projects in the test's own process, which pays for the imports only once."""

import copy
import functools
import importlib
import importlib.util
import logging
import os
import subprocess
import sys
import time
import unittest
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import test_device
import torch
from launch import (
    DEVICE,
    HERE,
    IN_BUNDLE,
    ON_GPU,
    PYTHON,
    Run,
    as_another_host,
    free_port,
    time_limit,
)

ZOO = HERE / "lightning_zoo" if IN_BUNDLE else HERE.parent / "e2e/lightning_zoo"
FUSED = ["--cuda.kernels=fused"] if ON_GPU else ["--accelerator=recording", "--recording.fused"]
LIBTORCH = ["--cuda.kernels=libtorch"] if ON_GPU else ["--accelerator=recording"]
# Of the distance between two runs' weights, relative to how far training has moved them.
TOLERANCES = {"32-true": 1e-3, "16-mixed": 0.02, "bf16-mixed": 0.08, "bf16-true": 0.25}
RANK = int(os.environ.get("TEST_RANK", "0"))


@dataclass
class Trained:
    trainer: object
    model: object
    loaders: dict
    start: dict
    weights: dict
    batches: list  # each with its epoch

    def outcome(self):
        metrics = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
        return {"weights": self.weights, "metrics": metrics, "step": self.trainer.global_step}


def weights_of(model):
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


class _Recorded:
    """Lightning would take a list of batches for a list of loaders."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def on_two_ranks(test):
    """Runs the test in two more processes, as the ranks of a cluster."""

    @functools.wraps(test)
    def launch(self):
        if "TEST_RANK" in os.environ:
            self.folder = Path(os.environ["TEST_FOLDER"])
            return test(self)
        common = os.environ | {"TEST_FOLDER": str(self.folder), "GLOO_SOCKET_IFNAME": "lo"}
        common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        ranks = [
            subprocess.Popen(
                [*PYTHON, HERE / "suite.py", self.id()],
                env=common | {"TEST_RANK": str(rank)} | self.place_of(rank),
            )
            for rank in range(2)
        ]
        # A rank may wait for ever for one that has failed.
        while all(each.poll() is None for each in ranks):
            time.sleep(0.1)
        for each in ranks:
            self.addCleanup(each.kill)
        return self.assertEqual([each.wait(10) for each in ranks], [0, 0], "as printed above")

    return launch


@unittest.skipUnless(importlib.util.find_spec("lightning"), "Lightning is not installed")
@time_limit(200)  # the first may have to compile the bridge
class Case(test_device.Case):
    def placement(self, package, strategy):
        """The Trainer's arguments that say where it runs."""
        return {"devices": 1, "strategy": strategy}

    def project(self, name):
        """The function that makes it, and its file."""
        sys.path.append(str(ZOO))
        if (ZOO / f"{name}.py").exists():
            file = importlib.import_module(name)
            return file.make, file
        file = importlib.import_module("python_models")
        return getattr(file, name), file

    def train(self, name, *options, run=None, batches=None, ckpt_path=None, **arguments):
        """Under dshost if there is a `run`. `batches` take the place of the project's own."""
        import dshost

        make, file = self.project(name)
        package = importlib.import_module(
            "pytorch_lightning" if hasattr(file, "pl") else "lightning.pytorch"
        )
        logging.disable(logging.INFO)
        warnings.simplefilter("ignore")
        torch.backends.cudnn.allow_tf32 = False  # which would magnify rounding
        package.seed_everything(3)
        made = make(**arguments.pop("making", {}))
        model, loaders, seen, start = made["model"], made.get("loaders", {}), [], {}

        class Recorder(package.Callback):
            def setup(self, trainer, module, stage):
                module.configure_model()
                start.update(start or weights_of(module))

            def on_train_batch_start(self, trainer, module, batch, index):
                if getattr(file, "RANDOM_DATA", False):
                    seen.append((trainer.current_epoch, copy.deepcopy(batch)))

        callbacks = [*made.get("callbacks", []), *arguments.pop("callbacks", []), Recorder()]
        root = self.folder / f"{run or 'lightning'}-files"
        own = getattr(file, "TRAINER", {"max_epochs": 2, "log_every_n_steps": 5}) | {
            "accelerator": DEVICE,
            "callbacks": callbacks,
            "default_root_dir": root,
            "enable_checkpointing": any(
                isinstance(each, package.callbacks.Checkpoint) for each in callbacks
            ),
            "enable_model_summary": False,
            "enable_progress_bar": False,
            "logger": package.loggers.CSVLogger(root, version=0),
        }
        strategy = arguments.pop("strategy", "auto")
        own |= self.placement(package, strategy if run else "auto") | arguments
        own["plugins"] = []
        if own.get("precision") == "16-mixed":
            # At the usual scale, Lightning's 16-bit gradients of the weights may overflow alone.
            scaler = torch.amp.GradScaler(init_scale=1024, growth_interval=10)
            own["plugins"] += [package.plugins.MixedPrecision(own.pop("precision"), DEVICE, scaler)]
        if batches:
            own["reload_dataloaders_every_n_epochs"] = 1
            loaders.pop("train", None)
            made.get("datamodule", model).train_dataloader = lambda: _Recorded(
                batch for epoch, batch in batches if epoch == trainer.current_epoch
            )
        if run:
            words = [*FUSED, *options] if LIBTORCH[0] not in options else options
            trainer = dshost.Trainer(run_dir=self.folder / run, options=words, **own)
        else:
            # Lightning would otherwise start MPI, if mpi4py is installed.
            own["plugins"] += [package.plugins.environments.LightningEnvironment()]
            trainer = package.Trainer(deterministic="warn", **own)
        try:
            data = loaders.get("train"), loaders.get("val"), made.get("datamodule")
            trainer.fit(model, *data, ckpt_path=ckpt_path)
        finally:
            torch.use_deterministic_algorithms(False)
        trained = getattr(model, "_orig_mod", model)
        return Trained(trainer, model, loaders, start, weights_of(trained), seen)

    def assert_reaches(self, ours, theirs, tolerance):
        self.assertEqual(ours.trainer.global_step, theirs.trainer.global_step)

        def distances(weights):
            return {
                name: (weights[name].double() - value.double()).norm().item()
                for name, value in theirs.weights.items()
                if value.is_floating_point()
            }

        errors, moves = distances(ours.weights), distances(theirs.start)
        error = torch.tensor([*errors.values()]).norm() / torch.tensor([*moves.values()]).norm()
        worst = sorted(errors, key=errors.get, reverse=True)[:4]
        details = [f"{name} is {errors[name]:.2g} off in {moves[name]:.2g}" for name in worst]
        print(f"the weights differ by {error:.2g} of their change", file=sys.stderr)
        self.assertLessEqual(error.item(), tolerance, "; ".join(details))

    def assert_same_bits(self, actual, expected):
        self.assert_close(actual.outcome(), expected.outcome(), 0)

    def check(self, name, *options, tolerance=None, **arguments):
        """The project reaches Lightning's weights to rounding, and resumes bit for bit."""
        label = "-".join(map(str, [name, *options, *arguments.values()]))
        tolerance = tolerance or TOLERANCES[arguments.get("precision", "32-true")]
        train = functools.partial(self.train, name, *options, **arguments)
        print(f"training {label}", file=sys.stderr)
        whole = None
        with self.subTest("against Lightning", case=label):
            whole = train(run=label)
            self.assert_reaches(whole, train(batches=whole.batches), tolerance)
        if whole is None:
            return
        with self.subTest("resumed", case=label):
            with self.assertRaises(SystemExit):
                train("--stop-at-step=7", run=f"{label}-parts")
            self.assert_same_bits(train(run=f"{label}-parts"), whole)
            if RANK == 0:
                resumed, unbroken = (Run(self.folder / (label + e), "") for e in ("-parts", ""))
                self.assertEqual(resumed.summary["inexact_because_of"], [])
                self.assertEqual(resumed.history()[-1], unbroken.history()[-1])


class OverNccl(Case):
    """For tests `on_two_ranks`, which NCCL takes for two hosts."""

    def place_of(self, rank):
        return {"NODE_RANK": str(rank), "LOCAL_RANK": "0"} | as_another_host(rank)

    def placement(self, package, strategy):
        if strategy == "auto":
            patience = timedelta(seconds=60)
            strategy = package.strategies.DDPStrategy(find_unused_parameters=True, timeout=patience)
        return {"devices": 1, "num_nodes": 2, "strategy": strategy}
