"""People's own Tuners, as a program: `own_tuner.py CASE FOLDER` leaves FOLDER/result.json."""

import json
import sys
from pathlib import Path

import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from dshost.tune.ray import start_local, trainable

TOY = ["toy", "--max-steps", "30", "--val-every", "10", "--log-every", "5", "--threads", "1"]


def run(folder, name, dshost, space, **run_config):
    config = tune.RunConfig(name=name, storage_path=str(folder), verbose=0, **run_config)
    (result,) = tune.Tuner(dshost, param_space=space, run_config=config).fit()
    return result


def describe(result):
    return {
        "id": result.metrics["trial_id"],
        "losses": list(result.metrics_dataframe["val/loss"]),
        "steps": list(map(int, result.metrics_dataframe["step"])),
        "checkpoints": [checkpoint.path for checkpoint, _ in result.best_checkpoints],
    }


def ranks(folder):
    """Two ranks to the end, then a trial that Tune stops, then one that dshost refuses."""
    dshost = trainable([*TOY, "--devices", "2"], directory=folder / "runs")
    space = {"optim": {"lr": tune.loguniform(0.01, 0.02)}}
    whole = run(folder, "whole", tune.with_resources(dshost, {"cpu": 2}), space)
    endless = trainable([*TOY, "--max-steps", "1e9"], directory=folder / "runs")
    stopped = run(folder, "stopped", endless, {}, stop={"training_iteration": 2})
    refused = run(folder, "refused", endless, {"optim.lrr": 1})
    return {"whole": describe(whole), "stopped": describe(stopped), "error": str(refused.error)}


def recovery(folder):
    """The test kills the worker at the gate."""
    gate = ["--plugin", "gate", "--gate.folder", str(folder / "gate"), "--gate.step", "25"]
    dshost = trainable([*TOY, *gate], directory=folder / "runs")
    return describe(run(folder, "r", dshost, {}, failure_config=tune.FailureConfig(max_failures=1)))


def population(folder, restore):
    """The trial with rate 0 takes over from the other after its first validation."""
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=1,
        custom_explore_fn=lambda config: config | {"optim.lr": 0.005},
        quantile_fraction=0.5,
        synch=True,
    )
    results = tune.Tuner(
        trainable(TOY, restore=restore, directory=folder / "runs"),
        param_space={"optim.lr": tune.grid_search([0.0, 0.02])},
        tune_config=tune.TuneConfig(metric="val/loss", mode="min", scheduler=scheduler),
        run_config=tune.RunConfig(
            storage_path=str(folder), stop={"training_iteration": 2}, verbose=0
        ),
    ).fit()
    return [describe(result) for result in results]


def cluster(folder):
    """Stays up for others to join, until its input ends."""
    (folder / "address").write_text(ray.get_runtime_context().gcs_address + "\n")
    sys.stdin.read()


if __name__ == "__main__":
    case, folder, *rest = sys.argv[1:]
    start_local(num_cpus=2)
    outcome = globals()[case](Path(folder), *rest)
    (Path(folder) / "result.json").write_text(json.dumps(outcome))
