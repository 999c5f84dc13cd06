"""A Python model on a real SLURM is requeued, and ends as if it had not been."""

import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from harness import ROOT, Run
from lightning_modules import Classifier
from lightning_runs import assert_same_bits, fit, on_ranks
from manual import save_files, used_by
from slurm_cluster import wait_for

pytest_plugins = ["slurm_cluster"]

SCRIPT = """
import json, time
import lightning as L
from dshost import Trainer
from lightning_modules import Classifier

class Paced(Classifier):
    def on_train_batch_end(self, *_):
        with open("pace.json") as file:
            time.sleep(json.load(file)["probe.pause"])

if __name__ == "__main__":
    L.seed_everything(3)
    model = Paced()
    trainer = Trainer(max_epochs=40, accelerator="cpu", log_every_n_steps=1, {place})
    trainer.fit(model)
    trainer.test(ckpt_path="best")
"""
COMMAND = "dshost --model.python {python} --seed 3 --max-epochs 40 --log-every 1 train.py:Paced"


@pytest.mark.parametrize(
    ("start", "options", "place"),
    [
        ("{python} train.py", "-N2 --ntasks-per-node=1", "devices=1, num_nodes=2, strategy='ddp'"),
        pytest.param(
            "{python} train.py", "-N1 --ntasks-per-node=2", "devices=2", marks=pytest.mark.slow
        ),
        pytest.param(COMMAND, "-N2", "", marks=pytest.mark.slow),
    ],
)
def test_a_signalled_job_is_requeued_and_ends_as_if_unbroken(cluster, start, options, place):
    (cluster.folder / "train.py").write_text(SCRIPT.format(place=place))
    cluster.environment |= {
        "PYTHONPATH": f"{ROOT / 'plugin_api/python'}:{Path(__file__).parent}",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    line = "srun " + start.format(python=sys.executable)
    job = cluster.sbatch("--open-mode=append", *options.split(), "--wrap", line)
    [directory] = wait_for(lambda: list(cluster.folder.glob(f"runs/*/{job}-*")))
    cluster.wait_for_steps(Run(directory))
    cluster.call("scancel", "--signal=USR1", job)
    cluster.finish(job)

    assert cluster.scontrol_calls == [["requeue", job]]
    assert "resuming from" in cluster.output
    unbroken = on_ranks(2, fit, "dshost", Classifier, devices=2, max_epochs=40)[0]
    assert_same_bits(load_file(directory / "model.safetensors"), unbroken["weights"])


@pytest.mark.slow
def test_the_guides_job_is_cancelled_and_resumes_when_submitted_again(cluster):
    for page in ("docs/guides/lightning.md", "docs/guides/slurm.md"):
        save_files(page, cluster.folder)
    submit, cancel, submit_again = used_by(__file__, "docs/guides/slurm.md")[0].splitlines()
    cluster.environment |= {
        "PATH": f"{Path(sys.executable).parent}:{cluster.job_path}",
        "PYTHONPATH": str(ROOT / "plugin_api/python"),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    run = Run(cluster.folder / "runs/cluster")

    job = cluster.call(*submit.split()).split()[-1]
    cluster.wait_for_steps(run)
    cluster.call(*cancel.replace("JOB", job).split())
    assert cluster.wait_for_stop(job) == "CANCELLED"
    assert run.summary["status"] == "stopped"
    stopped_at = run.summary["step"]

    job = cluster.call(*submit_again.split()).split()[-1]
    assert cluster.wait_for_stop(job) == "COMPLETED"
    assert f"step-{stopped_at:08}" in (cluster.folder / f"slurm-{job}.out").read_text()
    assert (run.summary["status"], run.summary["epoch"]) == ("finished", 100)
