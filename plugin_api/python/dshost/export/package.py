"""Writes the .pt2 file. The host reads its description, and the `exported` plugin the rest."""

import hashlib
import json
import platform
import re
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._inductor.package.package import package_aoti

from dshost.export.graphs import Graph
from dshost.export.optimizers import Optimization
from dshost.export.processor import Processor
from dshost.export.source import Settings
from dshost.export.weights import Weight

_FORMAT = 1
_EXTRA = "archive/extra"


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _describe_weight(number: int, weight: Weight) -> dict[str, Any]:
    return {
        "names": weight.names,
        "entry": f"{_EXTRA}/weights/{number}",
        "dtype": _dtype(weight.tensor),
        "shape": list(weight.tensor.shape),
        "buffer": weight.is_buffer,
        "trained": weight.trained,
        "decays": weight.decays,
        "rate-scale": weight.rate_scale,
        "optimizer": weight.optimizer or "",
    }


def _describe_graph(name: str, graph: Graph) -> dict[str, Any]:
    program, layout = graph.program, graph.program.layout
    files = sorted(graph.compiled.files, key=lambda file: file != graph.compiled.library)
    return {
        "splits": graph.splits,
        "precision": program.precision,
        "entries": [f"archive/data/aotinductor/{name}/{file.name}" for file in files],
        "inputs": [
            {"name": name, "dtype": _dtype(x), "shape": layout.shape(name)}
            for name, x in layout.example.items()
        ],
        "ranges": graph.ranges,
        "metrics": program.metrics,
        "predictions": program.predictions,
        "gradients": program.gradients,
    }


def _plugin_name(path: Path) -> str:
    """It names the default run directory."""
    name = re.sub("[^a-z0-9_]+", "-", path.stem.lower()).strip("-")[:64]
    return "exported" if name in ("", "model", "optim", "sched", "data") else name


@dataclass
class Package:
    title: str
    weights: list[Weight]
    graphs: list[Graph]
    optimization: Optimization
    defaults: Settings
    weight_per_sample: float
    device: str
    processor: Processor

    def _named_graphs(self) -> dict[str, Graph]:
        return {f"{i}-{x.splits[0]}-{x.program.precision}": x for i, x in enumerate(self.graphs)}

    def _description(self) -> dict[str, Any]:
        capability = torch.cuda.get_device_capability() if self.device == "cuda" else ()
        return {
            "format": _FORMAT,
            "help": f"{self.title}, exported",
            "libtorch": ".".join(re.findall(r"\d+", torch.__version__)[:3]),
            "device": self.device,
            "gpu": ".".join(map(str, capability)),
            "processor": {"machine": platform.machine(), "features": self.processor.features},
            "precisions": list(dict.fromkeys(graph.program.precision for graph in self.graphs)),
            "defaults": self.defaults,
            "optimizers": [{"name": name} for name in self.optimization.optimizers],
            "schedules": [f"{_EXTRA}/schedules/{i}" for i in range(len(self.optimization.tables))],
            "weight-per-sample": self.weight_per_sample,
            "weights": [_describe_weight(i, weight) for i, weight in enumerate(self.weights)],
            "graphs": [_describe_graph(*item) for item in self._named_graphs().items()],
        }

    def _entries(self, description: dict[str, Any]) -> Iterator[tuple[str, bytes]]:
        for weight, described in zip(self.weights, description["weights"], strict=True):
            values = weight.tensor.detach().cpu().contiguous().view(-1)
            yield described["entry"], values.view(torch.uint8).numpy().tobytes()
        for table, entry in zip(self.optimization.tables, description["schedules"], strict=True):
            yield entry, np.array(table, np.float64).tobytes()

    def write(self, path: Path) -> None:
        """Replaces the file only with a whole one."""
        description = self._description()
        digest = hashlib.sha256(json.dumps(description).encode())
        for graph in self.graphs:
            for file in graph.compiled.files:
                digest.update(file.read_bytes())
        files: Any = {
            name: [str(file) for file in graph.compiled.files]
            for name, graph in self._named_graphs().items()
        }
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as scratch:
            written = Path(scratch, "archive.pt2")  # its stem names the archive's root folder
            package_aoti(str(written), files)
            with zipfile.ZipFile(written, "a") as archive:
                for entry, content in self._entries(description):
                    digest.update(content)
                    archive.writestr(entry, content)
                description |= {"id": digest.hexdigest()[:16], "name": _plugin_name(path)}
                archive.writestr(f"{_EXTRA}/dshost.json", json.dumps(description, indent=1))
            written.replace(path)
