"""Follows the tutorial, and the guides that need no help from the tests of their own subject."""

import contextlib
import json

import pytest

from harness import Run
from manual import FULL, follow
from services import HERMETIC
from tracking import Tracked, mlflow_server


def test_the_tutorial_prints_what_it_shows(tmp_path):
    follow("docs/tutorial.md", tmp_path)
    assert Run(tmp_path / "runs/sgd").series("val/accuracy")[-1] > 0.7
    assert list(tmp_path.glob("runs/sgd/tensorboard/events.*"))


def test_a_failed_step_is_found_and_rerun(tmp_path):
    follow("docs/guides/failed-run.md", tmp_path)
    assert Run(tmp_path / "runs/bad").summary["status"] == "failed"


def test_torchrun_and_mpirun_start_two_ranks(tmp_path):
    on_loopback = {
        "PET_LOCAL_ADDR": "127.0.0.1",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    follow("docs/guides/many-nodes.md", tmp_path, **on_loopback)
    runs = [tmp_path / "runs/mpi", *tmp_path.glob("runs/fashion_mnist/trial-7*")]
    assert [Run(run).summary["samples"] for run in runs] == [100 * 2 * 64] * (2 if FULL else 1)


def test_metrics_reach_tensorboard_mlflow_and_wandb(tmp_path):
    variables = HERMETIC | {"HOME": str(tmp_path)}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    with mlflow_server(tmp_path) if FULL else contextlib.nullcontext() as server:
        variables |= {"MLFLOW_TRACKING_URI": server.url} if server else {}
        follow("docs/guides/log-metrics.md", tmp_path, **variables)
        assert list(tmp_path.glob("runs/a/tensorboard/events.*"))
        if server:
            Tracked(server, tmp_path / "runs/b").holds_exactly(Run(tmp_path / "runs/b"))
            assert list(tmp_path.glob("runs/a/wandb/offline-run-*/*.wandb"))


@pytest.mark.slow
def test_the_best_settings_of_a_search_train_again(tmp_path):
    follow("docs/guides/search.md", tmp_path)
    best = json.loads((tmp_path / "search/best.json").read_text())
    [run] = map(Run, tmp_path.glob("runs/fashion_mnist/*"))
    assert (run.config["optim.lr"], run.summary["epoch"]) == (best["optim.lr"], 4)
