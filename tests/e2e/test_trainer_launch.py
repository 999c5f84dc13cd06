"""dshost.Trainer in a script, a notebook and under torchrun, and the process that it leaves."""

import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as L
import pytest
import pytorch_lightning
import torch

import dshost
from harness import BUILD, ROOT, environment
from lightning_modules import Classifier, Faulty
from lightning_runs import QUIET, alone, assert_same_bits, fit, on_ranks, trainer_of

SCRIPT = """
import sys
import lightning as L
import torch
from dshost import Trainer
from lightning_modules import Classifier

L.seed_everything(3)
model = Classifier()
trainer = Trainer(max_epochs=2, devices=2, accelerator="cpu", strategy="ddp")
trainer.fit(model)
tested = trainer.test(ckpt_path="best")
if trainer.is_global_zero:
    torch.save({"weights": model.state_dict(), "tested": tested}, "result.pt")
"""


def run_script(folder, *launcher, status=0, **variables):
    (folder / "train.py").write_text(SCRIPT)
    paths = {"PYTHONPATH": f"{ROOT / 'plugin_api/python'}:{Path(__file__).parent}"}
    paths["PATH"] = f"{BUILD / 'bin'}:{os.environ['PATH']}"
    result = subprocess.run(
        [sys.executable, *launcher, "train.py"],
        cwd=folder,
        env=environment(OMP_NUM_THREADS="1", **paths, **variables),
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert result.returncode == status, result.stderr
    return result


@pytest.fixture(scope="module")
def expected():
    return on_ranks(2, fit, "dshost", Classifier, devices=2)[0]["weights"]


def test_a_script_starts_its_other_rank_and_resumes(expected, tmp_path):
    stopped = run_script(tmp_path, status=75, DSHOST_OPTIONS="--run-dir run --stop-at-step 7")
    assert "stopped at step 7" in stopped.stdout
    run_script(tmp_path, DSHOST_OPTIONS="--run-dir run")
    result = torch.load(tmp_path / "result.pt")
    assert_same_bits(dict(result["weights"]), expected)
    metrics = json.loads((tmp_path / "run" / "test" / "summary.json").read_text())["metrics"]
    assert metrics["test/loss"] == result["tested"][0]["test_loss"]
    # ModelCheckpoint has gone on in its first folder.
    assert [path.name for path in tmp_path.glob("lightning_logs/*/checkpoints/*")] == [
        "epoch=1-step=10.ckpt"
    ]


@pytest.mark.slow
def test_a_script_runs_under_torchrun(expected, tmp_path):
    run_script(
        tmp_path,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    assert_same_bits(dict(torch.load(tmp_path / "result.pt")["weights"]), expected)
    assert len(list(tmp_path.glob("runs/Classifier/*"))) == 1


def in_a_notebook():
    # Its earlier cells have used several threads, which a fork leaves behind.
    os.environ["OMP_NUM_THREADS"] = "2"
    torch.set_num_threads(2)
    torch.ones(2**20).exp()
    make = lambda: Classifier(width=512)  # noqa: E731
    return [fit("dshost", make, devices=2, strategy="ddp_notebook") for _ in range(2)]


def test_a_notebook_forks_its_other_rank_and_keeps_the_weights():
    first, second = alone(in_a_notebook)
    assert first["step"] == 10
    assert_same_bits(first, second)


def after_a_failure():
    with pytest.raises(ZeroDivisionError) as raised:
        fit("dshost", Faulty)
    assert raised.traceback[-1].name == "divisor"
    assert "dshost" not in L.LightningModule.log.__module__
    return fit("dshost", Classifier), fit("lightning", Classifier), list(Path().iterdir())


def test_a_failure_raises_the_users_exception_and_leaves_no_trace():
    ours, theirs, files = alone(after_a_failure)
    assert_same_bits(ours, alone(fit, "dshost", Classifier))
    assert_same_bits(theirs, alone(fit, "lightning", Classifier))
    assert files == []


def fit_twice(kind):
    L.seed_everything(0)
    model, trainer = Classifier(), trainer_of(kind, max_epochs=1)
    trainer.fit(model)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    trainer.save_checkpoint("last.ckpt")
    assert pickle.loads(pickle.dumps(trainer)).global_step == 20
    return Classifier.load_from_checkpoint("last.ckpt").state_dict()


def test_a_trainer_goes_on_in_a_second_fit():
    torch.testing.assert_close(alone(fit_twice, "dshost"), alone(fit_twice, "lightning"))


def with_the_other_package():
    class Own(dshost.Trainer):
        def __init__(self):
            super().__init__(max_steps=2, logger=False, **QUIET)

    class Model(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight * batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.25)

    trainer, model, seen = Own(), Model(), []
    note = pytorch_lightning.callbacks.LambdaCallback(on_fit_end=lambda *_: seen.append("end"))
    trainer.callbacks.append(note)
    trainer.fit_loop.epoch_loop.max_steps = 3
    trainer.fit(model, torch.ones(5))
    assert seen == ["end"]
    assert isinstance(trainer, Own) and isinstance(trainer, pytorch_lightning.Trainer)
    return model.weight.item(), [
        path.name for path in Path().glob("runs/Model/*/model.safetensors")
    ]


def test_a_subclass_takes_a_module_of_either_package():
    assert alone(with_the_other_package) == (0.25, ["model.safetensors"])


def tuned(kind):
    L.seed_everything(0)
    model, trainer = Classifier(samples=400), trainer_of(kind, max_epochs=1)
    L.tuner.Tuner(trainer).lr_find(model, min_lr=1e-4, max_lr=0.5, num_training=30)
    trainer.fit(model)
    return model.hparams.lr, trainer.global_step


def test_lightnings_tuner_finds_a_rate_for_it():
    ours = alone(tuned, "dshost")
    assert ours == alone(tuned, "lightning")
    assert ours[0] != 0.01


class Forking(Classifier):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join(10)
        assert child.exitcode == -signal.SIGTERM


def test_a_hook_may_end_a_child_of_its_own():
    assert not alone(fit, "dshost", Forking, max_steps=3)["stopped"]


class SignalledLate(Classifier):
    def on_train_end(self):
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_at_the_end_of_one_fit_stops_the_next():
    results = alone(lambda: [fit("dshost", make) for make in (SignalledLate, Classifier)])
    assert [each["stopped"] for each in results] == [False, True]


def after_many_calls():
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    counts = []
    for _ in range(3):
        trainer_of("dshost").validate(Classifier(), verbose=False)
        counts.append(len(list(Path("/proc/self/fd").iterdir())))
    return counts, torch.backends.cudnn.conv.fp32_precision


def test_calls_leave_no_descriptors_and_keep_pytorchs_flags():
    counts, precision = alone(after_many_calls)
    assert (counts[1], precision) == (counts[2], "ieee")


def after_using_a_gpu():
    model, trainer = Classifier(), trainer_of("dshost", devices=2, strategy="ddp_notebook")
    torch.cuda.is_initialized = lambda: sys._getframe(1).f_code.co_name == "launch"
    with pytest.raises(dshost.errors.UsageError, match="cannot be forked"):
        trainer.fit(model)
    return [each.test(model, verbose=False) for each in (trainer, trainer_of("lightning"))]


def test_a_notebook_that_cannot_fork_evaluates_alone():
    torch.testing.assert_close(*alone(after_using_a_gpu))


BROKEN_MPI = """
import os
import lightning, pytorch_lightning
import dshost

for package in (lightning, pytorch_lightning):
    dshost.Trainer(accelerator="cpu", callbacks=[package.Callback()])
print("made", flush=True)
os.environ["OMPI_COMM_WORLD_SIZE"] = "2"
dshost.Trainer(accelerator="cpu")
"""


def test_mpi_is_started_only_under_its_own_launcher(tmp_path):
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py/__init__.py").touch()
    (tmp_path / "mpi4py/MPI.py").write_text("import os; os._exit(42)")
    (tmp_path / "mpi4py-4.0.dist-info").mkdir()
    (tmp_path / "mpi4py-4.0.dist-info/METADATA").write_text("Name: mpi4py\nVersion: 4.0\n")
    result = subprocess.run(
        [sys.executable, "-c", BROKEN_MPI],
        cwd=tmp_path,
        env=environment(PYTHONPATH=str(ROOT / "plugin_api/python")),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.stdout, result.returncode) == ("made\n", 42), result.stderr


def gradient_of_a_compiled_layer_after_a_fit():
    def make():
        model = Classifier()
        model.head = torch.compile(model.head, backend="aot_eager")
        return model

    fit("dshost", make, max_steps=1, limit_val_batches=0)
    layer = torch.nn.Linear(2, 1)
    torch.compile(layer, backend="aot_eager")(torch.ones(3, 2)).sum().backward()
    return layer.weight.grad


def test_what_is_compiled_after_a_run_has_gradients():
    assert_same_bits(alone(gradient_of_a_compiled_layer_after_a_fit), torch.full((1, 2), 3.0))
