"""dshost-convert takes the weights out of whatever torch.save wrote, and runs none of it."""

import argparse
import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import os
import re
import sys
import types
from pathlib import Path

import cloudpickle
import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch import nn

from dshost.convert.state_dicts import ConversionError, convert

WEIGHTS = {"a": torch.arange(6.0).view(2, 3)}


def converted(path):
    convert(path, path.with_suffix(".safetensors"))
    return load_file(path.with_suffix(".safetensors"))


@dataclasses.dataclass(frozen=True, slots=True)
class Sizes:
    class Kind(enum.Enum):
        WIDE = 1

    class Nested(list):
        pass

    width: int


Pair = collections.namedtuple("Pair", "first second")
ODDITIES = {
    "config": OmegaConf.create({"layers": [1, {"width": "${layers.0}"}]}),
    "numpy": [np.float64(1), np.arange(3), np.array([None]), np.random.default_rng(0)],
    "classes": [
        Sizes(1),
        Sizes.Kind.WIDE,
        Sizes.Nested([1, 2]),
        Pair(1, 2),
        nn.ReLU,
        nn.Linear(1, 1),
    ],
    "containers": [
        {1},
        frozenset([2]),
        collections.deque([1]),
        collections.defaultdict(list, a=[]),
    ],
    "keys": {Sizes(2): 1, Path("a"): 2, (1, 2): b"\xff"},
    "functions": [functools.partial(torch.optim.Adam, lr=1), torch.relu, Path("a").exists],
    "values": [datetime.date.min, fractions.Fraction(1, 3), re.compile("a"), 1j, 10**30, range(3)],
    "torch": [torch.device("cpu"), torch.float16, torch.Size([1]), torch.empty(1, device="meta")],
    "options": argparse.Namespace(name="a", entries=1, arguments=2),
}


class Remembering(lightning.Callback):
    def state_dict(self):
        return ODDITIES


class Module(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]


@pytest.mark.parametrize("settings", [ODDITIES, ODDITIES["config"]], ids=["dict", "omegaconf"])
def test_the_weights_come_out_of_a_real_lightning_checkpoint(tmp_path, settings):
    model = Module(settings)
    saving = callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        callbacks=[saving, callbacks.EarlyStopping("loss"), callbacks.Timer(), Remembering()],
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 2), 4))
    torch.testing.assert_close(converted(Path(saving.best_model_path)), dict(model.state_dict()))


@pytest.mark.parametrize(
    "options",
    [
        {"_use_new_zipfile_serialization": False},
        {"pickle_protocol": 5},
        {"pickle_module": cloudpickle},
    ],
    ids=["legacy", "protocol 5", "cloudpickle"],
)
def test_every_way_of_saving_is_read(tmp_path, options):
    class Local:
        def method(self):
            return lambda: self

    content = {"before": torch.ones(3).half(), "state_dict": WEIGHTS, "others": ODDITIES}
    local = {"local": Local()} if "pickle_module" in options else {}
    torch.save(content | local, tmp_path / "a.pt", **options)
    torch.testing.assert_close(converted(tmp_path / "a.pt"), WEIGHTS)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("is_zip", [True, False])
def test_nothing_is_run_or_imported(tmp_path, monkeypatch, is_zip):
    with monkeypatch.context() as patch:
        module = types.ModuleType("their_project")
        module.Config = type("Config", (dict,), {"__module__": module.__name__})
        patch.setitem(sys.modules, module.__name__, module)
        content = module.Config(WEIGHTS, b=MakesAFolder(tmp_path / "made"))
        torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    (tmp_path / "their_project.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    torch.testing.assert_close(converted(tmp_path / "a.pt"), WEIGHTS)
    assert not (tmp_path / "made").exists()
    assert "their_project" not in sys.modules


class Subclass(torch.Tensor):
    pass


def test_tensors_of_every_kind_keep_their_values(tmp_path):
    x = torch.arange(12.0).view(3, 4)
    noted = nn.Parameter(x.clone())
    noted.note = Sizes(1)
    kinds = [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.int64]
    plain = {str(kind): x.to(kind) for kind in kinds}
    plain |= {"view": x[1:, ::2].t(), "scalar": x[1, 1], "empty": torch.empty(0, 2)}
    plain |= {"conjugate": (x * 1j).conj(), "negative": (x * 1j).conj().imag}
    odd = {"parameter": nn.Parameter(x), "noted": noted, "subclass": x.as_subclass(Subclass)}
    odd |= {"coo": x.to_sparse(), "csr": x.to_sparse_csr()}
    torch.save(plain | odd | {"net._extra_state": {"a": x}}, tmp_path / "a.pt")
    expected = plain | dict.fromkeys(odd, x)
    torch.testing.assert_close(converted(tmp_path / "a.pt"), expected, rtol=0, atol=0)


def test_a_weight_without_values_is_named(tmp_path):
    torch.save(WEIGHTS | {"b": torch.empty(1, device="meta")}, tmp_path / "a.pt")
    with pytest.raises(ConversionError, match="cannot read 'b'"):
        converted(tmp_path / "a.pt")


def test_a_file_saved_without_checksums_is_read(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(WEIGHTS, tmp_path / "a.pt")
    torch.testing.assert_close(converted(tmp_path / "a.pt"), WEIGHTS)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_cut_short_is_refused(tmp_path, is_zip):
    torch.save(WEIGHTS, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    whole = (tmp_path / "a.pt").read_bytes()
    for size in range(0, len(whole), 7):
        (tmp_path / "a.pt").write_bytes(whole[:size])
        with pytest.raises(ConversionError, match=r"a\.pt"):
            converted(tmp_path / "a.pt")


def test_a_changed_weight_is_noticed(tmp_path):
    torch.save(WEIGHTS, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(np.float32(5).tobytes(), np.float32(6).tobytes()))
    with pytest.raises(ConversionError, match="CRC"):
        converted(path)


def test_a_sharded_checkpoint_is_told_how_to_become_one_file(tmp_path):
    with pytest.raises(ConversionError, match="consolidate_checkpoint"):
        converted(tmp_path)
