"""Runs dshost from a build or a bundle, with nothing but Python and the torch wheel."""

import json
import os
import random
import struct
import subprocess
import sys
from array import array
from dataclasses import dataclass
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
IN_BUNDLE = (HERE / "bin/dshost").exists()
PREFIX = HERE if IN_BUNDLE else Path(os.environ.get("DSHOST_BUILD", HERE.parent.parent / "build"))
DEVICE = os.environ.get("DSHOST_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"

# A bundle has no oneDNN.
CPU = ["--accelerator=cpu", "--cpu.matmul=libtorch"]
# In a GPU's place, the CPU takes the GPU's way through the loop.
ON_DEVICE = ["--accelerator=cuda"] if ON_GPU else [*CPU, "--check-steps=late"]


def environment():
    launchers = ("SLURM_", "DSHOST_", "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHEL", "OMPI_")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(launchers)}
    folders = [Path(torch.__file__).parent / "lib", PREFIX / "lib/carried"]
    libraries = [*map(str, folders), *filter(None, [inherited.get("LD_LIBRARY_PATH")])]
    return inherited | {
        "LD_LIBRARY_PATH": ":".join(libraries),
        "DSHOST_PLUGIN_PATH": str(PREFIX / "tests/lib"),
    }


@dataclass
class Run:
    directory: Path
    stderr: str

    @property
    def summary(self):
        return json.loads((self.directory / "summary.json").read_text())

    @property
    def log(self):
        return (self.directory / "logs/rank-0.log").read_text()

    @property
    def checkpoints(self):
        return sorted(int(p.name[5:]) for p in self.directory.glob("checkpoints/step-*"))

    def history(self):
        rows = map(json.loads, (self.directory / "metrics.jsonl").read_text().splitlines())
        return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in rows]

    def series(self, name):
        return [row[name] for row in self.history() if name in row]

    def outcome(self):
        """All that must be the same to the bit in equal runs."""
        return self.summary["weights_hash"], self.history()

    def weights(self):
        """model.safetensors, in which these tests' models have only fp32."""
        data = bytearray((self.directory / "model.safetensors").read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        entries = json.loads(data[8:start])
        entries.pop("__metadata__", None)
        values = torch.frombuffer(data, dtype=torch.float32, offset=start)
        return {
            name: values[slice(*(at // 4 for at in entry["data_offsets"]))].view(entry["shape"])
            for name, entry in entries.items()
        }


def fit(directory, *arguments, status=0, device=ON_DEVICE, wrapper=()):
    words = [*wrapper, PREFIX / "bin/dshost", "--run-dir", directory, "--threads=1"]
    result = subprocess.run(
        [str(word) for word in (*words, *device, *arguments)],
        env=environment(),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
        check=False,
    )
    if result.returncode != status:
        raise AssertionError(f"status {result.returncode}, not {status}:\n{result.stderr}")
    return Run(Path(directory), result.stderr)


def make_images(folder, count):
    """Noise in Fashion-MNIST's files. Returns the images as its plugin scales them, and labels."""
    choice = random.Random(0)
    pixels = bytearray(choice.randbytes(count * 784))
    labels = bytearray(pixel * 10 // 256 for pixel in pixels[::784])
    for stem in ("train", "t10k"):
        header = struct.pack(">4I", 0x803, count, 28, 28)
        (folder / f"{stem}-images-idx3-ubyte").write_bytes(header + pixels)
        (folder / f"{stem}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, count) + labels
        )
    mean, deviation = torch.tensor([0.2860, 0.3530]) * 255
    images = torch.frombuffer(pixels, dtype=torch.uint8).view(count, 784)
    return (images - mean) * (1 / deviation), torch.frombuffer(labels, dtype=torch.uint8).long()


def make_tokens(path, count, context, vocabulary):
    """A file of `count` windows for `gpt`. Returns their inputs and their targets."""
    assert sys.byteorder == "little"
    choice = random.Random(0)
    # Low tokens are the likelier ones, so that there is something to learn.
    tokens = [int(choice.random() ** 4 * vocabulary) for _ in range(count * context + 1)]
    path.write_bytes(array("H", tokens).tobytes())
    row = torch.tensor(tokens)
    return row[:-1].view(count, context), row[1:].view(count, context)
