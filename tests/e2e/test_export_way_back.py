"""Runs the way back into from_pretrained as the guide gives it, with the real transformers."""

import lightning
import pytest
import torch
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2LMHeadModel

from dshost.export.weights import weights_of
from exports import tool
from harness import fit
from manual import used_by

[WAY_BACK] = used_by(__file__, "docs/guides/export.md")
IDS = torch.arange(24).view(4, 6)


class Wrapped(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 24, "n_positions": 6, "n_embd": 4, "n_layer": 1, "n_head": 1}
        self.lm = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def training_step(self, batch):
        return self.lm(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(IDS, 4)


@pytest.fixture
def follow_the_manual(tmp_path, monkeypatch):
    def follow():
        monkeypatch.chdir(tmp_path)
        names = {"model": Wrapped()}
        exec(WAY_BACK, names)
        return names["trained"]

    return follow


def test_a_wrapped_model_comes_back_with_the_runs_weights(tmp_path, follow_the_manual):
    model = Wrapped()
    for parameter in model.parameters():
        parameter.data.normal_()
    (tmp_path / "RUN").mkdir()
    named = {name: x.tensor.data.clone() for x in weights_of(model) for name in x.names}
    save_file(named, tmp_path / "RUN" / "model.safetensors")
    torch.testing.assert_close(follow_the_manual().state_dict(), model.lm.state_dict())


@pytest.mark.slow
def test_a_wrapped_model_comes_back_trained(tmp_path, follow_the_manual):
    tool("export", f"{__file__}:Wrapped", "-o", tmp_path / "m.pt2", "--data", tmp_path / "data")
    fit(tmp_path / "RUN", "--model.data", tmp_path / "data", "--max-steps", 40, tmp_path / "m.pt2")
    before, after = (x.eval()(IDS, labels=IDS).loss for x in (Wrapped().lm, follow_the_manual()))
    assert after < before / 2
