"""Runs dshost from a build or a bundle, with nothing but Python and the torch wheel."""

import json
import os
import random
import re
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
IN_BUNDLE = (HERE / "bin/dshost").exists()
PREFIX = HERE if IN_BUNDLE else Path(os.environ.get("DSHOST_BUILD", HERE.parent.parent / "build"))
DEVICE = os.environ.get("DSHOST_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
# This Python, started as this process was.
PYTHON = [sys.executable, "-B", *(["-S"] if sys.flags.no_site else [])]
PACKAGES = HERE / "python" if IN_BUNDLE else HERE.parent.parent / "plugin_api/python"

# A bundle has no oneDNN.
CPU = ["--accelerator=cpu", "--cpu.matmul=libtorch"]
FAST = ["--accelerator=cuda", "--cuda.kernels=fused", "--cuda.graphs"]
# In a GPU's place, the CPU takes the GPU's way through the loop.
ON_DEVICE = FAST if ON_GPU else [*CPU, "--check-steps=late"]


def matters_most(test):
    """Marks a test, or a class of them, to start before the others."""
    test.matters_most = True
    return test


def time_limit(seconds):
    """Gives a test, or each of a class, another limit than run.py's --time-limit."""

    def mark(test):
        test.time_limit = seconds
        return test

    return mark


@cache
def library_folders():
    """The newer C++ runtime must serve, since a model may be compiled on this machine."""

    def release(library):
        return max(map(int, re.findall(rb"GLIBCXX_3\.4\.(\d+)", library.read_bytes())))

    folders = [Path(torch.__file__).parent / "lib", PREFIX / "lib/carried"]
    carried = PREFIX / "lib/carried/c++/libstdc++.so.6"
    loaded = re.search(r"/.*/libstdc\+\+\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M)
    if carried.exists() and (not loaded or release(carried) > release(Path(loaded[0]))):
        folders.append(carried.parent)
    return folders


def environment():
    launchers = ("SLURM_", "DSHOST_", "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHEL", "OMPI_")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(launchers)}
    libraries = [*map(str, library_folders()), *filter(None, [inherited.get("LD_LIBRARY_PATH")])]
    return inherited | {
        "LD_LIBRARY_PATH": ":".join(libraries),
        "DSHOST_PLUGIN_PATH": str(PREFIX / "tests/lib"),
    }


def environment_for_python():
    """For a process in which dshost.Trainer may run, or which imports this module."""
    path = f"{PREFIX / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    return environment() | {"PATH": path, "DSHOST_TEST_DEVICE": DEVICE, "DSHOST_BUILD": str(PREFIX)}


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

    def rows(self):
        return list(map(json.loads, (self.directory / "metrics.jsonl").read_text().splitlines()))

    def history(self):
        return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in self.rows()]

    def series(self, name):
        return [row[name] for row in self.history() if name in row]

    def outcome(self):
        """All that must be the same to the bit in equal runs."""
        return self.summary["weights_hash"], self.history()

    def weights(self):
        """model.safetensors. These tests' models have fp32, and bytes for a LoRA base's hash."""
        data = bytearray((self.directory / "model.safetensors").read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        entries = json.loads(data[8:start])
        entries.pop("__metadata__", None)
        values = torch.frombuffer(data, dtype=torch.uint8, offset=start)
        types = {"F32": torch.float32, "U8": torch.uint8}
        return {
            name: values[slice(*entry["data_offsets"])]
            .view(types[entry["dtype"]])
            .view(entry["shape"])
            for name, entry in entries.items()
        }


def run_dshost(directory, arguments, wrapper=(), variables=None, timeout=900, command="fit"):
    words = [*wrapper, PREFIX / "bin/dshost", command, "--run-dir", directory, "--threads=1"]
    return subprocess.run(
        [str(word) for word in (*words, *arguments)],
        env=environment() | (variables or {}),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        check=False,
    )


def fit(directory, *arguments, status=0, device=ON_DEVICE, **options):
    result = run_dshost(directory, [*device, *arguments], **options)
    if result.returncode != status:
        raise AssertionError(f"status {result.returncode}, not {status}:\n{result.stderr}")
    return Run(Path(directory), result.stderr)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def as_another_host(rank):
    """NCCL allows two ranks on one GPU only if it takes them for two hosts."""
    return {"NCCL_HOSTID": f"node-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def fit_on_two_nodes(directory, *arguments, status=0, device=ON_DEVICE, **options):
    """Two ranks over NCCL on one GPU."""
    rendezvous = f"--rendezvous=127.0.0.1:{free_port()}"

    def run_node(rank):
        place = ["--nodes=2", f"--node-rank={rank}", "--devices=1", rendezvous]
        words = [*device, *place, *arguments]
        return run_dshost(directory, words, variables=as_another_host(rank), **options)

    with ThreadPoolExecutor(2) as pool:
        nodes = list(pool.map(run_node, range(2)))
    stderr = "".join(node.stderr for node in nodes)
    if (statuses := [node.returncode for node in nodes]) != [status, status]:
        raise AssertionError(f"statuses {statuses}, not {status}:\n{stderr}")
    return Run(Path(directory), stderr)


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


def likely_low_tokens(count, vocabulary):
    """Low tokens are the likelier ones, so that there is something to learn."""
    draws = torch.rand(count, generator=torch.Generator().manual_seed(0))
    return (draws.double() ** 4 * vocabulary).long()


def write_tensor(path, values, dtype):
    assert sys.byteorder == "little"
    content = bytearray(dtype.itemsize * len(values))
    torch.frombuffer(content, dtype=dtype).copy_(values)
    path.write_bytes(content)


def make_tokens(path, count, context, vocabulary):
    """A file of `count` windows for `gpt`. Returns their inputs and their targets."""
    row = likely_low_tokens(count * context + 1, vocabulary)
    write_tensor(path, row, torch.uint16)
    return row[:-1].view(count, context), row[1:].view(count, context)
