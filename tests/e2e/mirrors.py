"""What the tests of the mirror share."""

import shlex

from harness import fit
from services import HERMETIC

# Forty steps with a validation every five, of which step 10's is the best.
SCORED = shlex.split(
    "toy --plugin ckpt --model.samples 80 --model.dropout 0.1 --max-epochs 4 --log-every 1 "
    "--val-every 5 --plugin scripted --scripted.scores 5,1,3,4,2,9,6,4 --ckpt.monitor val/score "
    "--ckpt.keep 2"
)


def train(directory, mirror, *options, env=None, **keywords):
    env = HERMETIC | (env or {})
    return fit(directory, *SCORED, "--ckpt.mirror", mirror, *options, env=env, **keywords)


def stop_at(step, directory, mirror, *options, **keywords):
    return train(directory, mirror, "--stop-at-step", step, *options, status=75, **keywords)


def mirrored_steps(mirror):
    return sorted(int(p.name[5:13]) for p in mirror.glob("*/checkpoints/step-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
