"""The speed of a model exported from Python, beside the same in Lightning and torch.compile."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from common import BUILD, execute, spread, verdict
from contest import Contest, peer_server
from steps import GPT, MLP, take_turns
from work import Work

ORDER = "order.json"
WORKS = [
    replace(MLP, peers=("Lightning",), targets={"Lightning": 4}),
    replace(GPT, peers=("torch.compile",), targets={"torch.compile": 1}),
]


class ExportedContest(Contest):
    """dshost trains an export of the very module that its peers train."""

    package: Path | None = None

    def __init__(self, work: Work, folder: Path) -> None:
        super().__init__(work, folder)  # the shipped model gives the initial weights
        self.package, self.data = folder / f"{work.model}.pt2", folder / work.model
        (folder / ORDER).write_text(self.order("export"))
        outputs = ["-o", self.package, "--data", self.data]
        execute([BUILD / "bin/dshost-export", f"{__file__}:ordered_model", *outputs], folder)

    def model(self) -> list[object]:
        return [self.package, "--model.data", self.data] if self.package else super().model()


def bench_exported(folder: Path, rounds: int) -> None:
    with peer_server(folder) as server:
        for work in WORKS:
            contest = ExportedContest(work, folder)
            peers = {peer: partial(contest.run_peer, peer, server) for peer in work.peers}
            rates, gap = take_turns(work, {"dshost": contest.run_dshost, **peers}, rounds)

            print(f"\nExported {work.title}, one thread\n| Trainer | ms a step |\n|---|---|")
            for name, values in rates.items():
                print(f"| {name} | {spread([1e3 * work.batch / rate for rate in values], '.4g')} |")
            print(f"Losses agree to {gap:.2%}.")
            for peer, target in work.targets.items():
                lead = median(rates["dshost"]) / median(rates[peer])
                print(f"Target, {target} times {peer}: {lead:.2f}, {verdict(lead >= target)}")


def ordered_model() -> dict[str, Any]:
    """The factory for dshost-export."""
    from safetensors.torch import load_file
    from torch.utils.data import DataLoader, TensorDataset

    from peer_models import make_model, make_optimizer, read_samples

    order = json.loads(Path(ORDER).read_text())
    work = Work(**order["work"])
    model, weights = make_model(work), load_file(order["weights"])
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    samples = TensorDataset(*read_samples(work, Path(order["tokens"])))
    return {
        "model": model,
        "loss": lambda model, batch: model(*batch),
        "optimizer": make_optimizer(work, model),
        "loaders": {"train": DataLoader(samples, work.batch)},
        "sequences": [],  # of a fixed length, as they are for torch.compile
    }
