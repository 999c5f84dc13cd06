"""Makes the stored runs of a new release: ./dev python tests/abi/store_runs.py FOLDER

Each run is stopped, copied to FOLDER/NAME/stopped, and then resumed to its end, of which
FOLDER/NAME/finished keeps the results.
"""

import shutil
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "e2e"))

from harness import fit

# config.json records where a run was, so this names no one's folder.
PLACE = Path("/tmp/stored-run")

COMMON = ["toy", "--model.norm=sync", "--model.samples=40", "--model.trace", "--max-steps=16"]
COMMON += ["--global-batch-size=8", "--max-epochs=9", "--val-every=2", "--log-every=4"]
COMMON += ["--plugin=ckpt", "--ckpt.keep=1", "--no-plugin=progress"]
RUNS = {
    "single": [
        *("--optim.name=sgd", "--optim.momentum=0.9", "--optim.lr=0.1", "--plugin=ema"),
        *("--ema.decay=0.75", "--sched.name=plateau", "--sched.threshold=0.9"),
        *("--sched.patience=1", "--sched.factor=0.5", "--plugin=early-stop"),
        *("--early-stop.min-delta=10", "--early-stop.patience=6"),
    ],
    "sharded": [
        *("--plugin=sharded", "--devices=2", "--optim.name=adamw", "--optim.eps=1e-3"),
        *("--sched.name=cosine", "--sched.warmup=2"),
    ],
    # At the stop, the ranks are two steps apart.
    "diverged": [
        *("--plugin=local_sgd", "--local_sgd.every=4", "--devices=2", "--model.norm=local"),
        *("--optim.name=sgd", "--optim.momentum=0.9", "--optim.lr=0.1", "--plugin=ema"),
        "--ema.decay=0.75",
    ],
}


def keep(target, *names):
    target.mkdir(parents=True)
    for path in (path for name in names for path in PLACE.glob(name)):
        if path.is_dir():
            shutil.copytree(path, target / path.name, symlinks=True)
        else:
            shutil.copy(path, target)


for name, arguments in RUNS.items():
    target = Path(sys.argv[1]) / name
    PLACE.mkdir()
    fit(PLACE, *COMMON, *arguments, "--stop-at-step=6", status=75)
    keep(target / "stopped", "checkpoints", "*.json", "metrics.*", ".run-id")
    for keys in PLACE.glob("keys-*"):
        keys.unlink()
    fit(PLACE, *COMMON, *arguments)
    keep(target / "finished", "model.safetensors", "metrics.jsonl", "summary.json", "keys-*")
    shutil.rmtree(PLACE)
