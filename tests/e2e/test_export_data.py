"""dshost-export --data gives the loader's own batches, or refuses with the cause."""

import random
from functools import partial

import lightning
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from timm.data import Mixup
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader, default_collate

from dshost.export import Refusal
from dshost.export.batch import Layout
from dshost.export.datasets import loader_settings, sample_axes, write_data
from dshost.export.lightning_module import lightning_source
from exports import tool
from harness import fit

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
POINTS = data.TensorDataset(X, torch.arange(12) % 3)
LINES = [torch.arange(1, 3 + 5 * i % 7) * (i + 1) for i in range(12)]


@pytest.fixture
def written(tmp_path):
    def write(loader, *ignore):
        write_data({"train": loader}, tmp_path, ignore)
        return load_file(tmp_path / "train.safetensors")

    return write


class Stream(data.IterableDataset):
    def __init__(self, one_pass):
        self.one_pass = one_pass

    def __iter__(self):
        return iter(self.one_pass())


def time_major(lines):
    """Each batch has a label a sample too, whose dimension is the first."""
    return pad_sequence(lines), torch.stack([line[0] for line in lines])


@pytest.mark.parametrize("dataset", [LINES, Stream(lambda: LINES)], ids=["indexed", "stream"])
def test_time_major_batches_are_stored_by_sample_and_reach_the_step_as_they_were(written, dataset):
    loader = DataLoader(dataset, 3, collate_fn=time_major)
    stored = written(loader)
    assert stored["0"].equal(pad_sequence(LINES, batch_first=True))
    assert stored["0.lengths"].tolist() == [len(line) for line in LINES]

    layout = Layout.of(list(loader), None, "cpu", sample_axes(loader))
    given = layout.batch([stored["0"][:3, : stored["0.lengths"][:3].max()], stored["1"][:3]])
    torch.testing.assert_close(given, next(iter(loader)))
    assert given[0].is_contiguous()


def test_a_time_major_batch_as_long_as_it_is_wide_is_not_taken_for_rows(written):
    assert written(DataLoader(X, 4, collate_fn=partial(torch.stack, dim=1)))["0"].equal(X)


def to_a_multiple_of_four(lines):
    rows = pad_sequence(lines, True, -1)
    return nn.functional.pad(rows, (0, -rows.shape[1] % 4), value=-1)


@pytest.mark.parametrize(
    "collate",
    [
        to_a_multiple_of_four,
        lambda lines: pad_sequence(sorted(lines, key=len), True, -1),
        lambda lines: pad_sequence(lines, True, -1).squeeze(),
    ],
    ids=["multiple", "sorted", "squeezed"],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_each_sample_is_stored_as_its_collate_fn_pads_it(written, collate, workers):
    rows = written(DataLoader(LINES, 4, collate_fn=collate, num_workers=workers))["0"]
    assert rows.equal(pad_sequence(LINES, True, -1))


def test_a_collate_fn_may_change_its_samples(written):
    def collate(samples):
        return torch.stack([sample.pop("x").add_(1) for sample in samples])

    assert written(DataLoader([{"x": x} for x in X], 4, collate_fn=collate))["0"].equal(X + 1)


def test_items_that_are_batches_are_stored_by_their_rows(written):
    loader = DataLoader(X.split(5), collate_fn=lambda items: items[0])
    assert written(loader)["0"].equal(X)
    assert loader_settings(loader, 5, True)["batch-size"] == 5


def after(change):
    return DataLoader(POINTS, 4, collate_fn=lambda samples: change(*default_collate(samples)))


def of_lines(collate):
    return DataLoader(LINES, 4, collate_fn=collate)


class Transposing(DataLoader):
    def __iter__(self):
        return (batch.t() for batch in super().__iter__())


def shifted(lines):
    rows = pad_sequence(lines, True)
    return rows[:, :-1], rows[:, 1:]


MIXES, PADS = "depend on the rest of its batch", "by padding it at the end"
NO_AXIS = "gives '1' no single dimension that counts the samples"
UNFIT = {
    "a mask as large as the batch": (after(lambda x, y: (x, torch.ones(4, 4))), NO_AXIS),
    "a count": (after(lambda x, y: (x, y.sum())), NO_AXIS),
    "pairs of samples": (after(lambda x, y: (x, x @ x.t())), NO_AXIS),
    "two views": (after(lambda x, y: (y, torch.cat([x, -x]))), NO_AXIS),
    "positions as labels": (after(lambda x, y: (x, torch.arange(len(y)))), f"'1' {MIXES}"),
    "a batch's mean": (after(lambda x, y: (x - x.mean(0), y)), f"'0' {MIXES}"),
    "neighbours": (after(lambda x, y: (0.7 * x + 0.3 * x.roll(1, 0), y)), f"'0' {MIXES}"),
    "timm's mixup": (after(Mixup(num_classes=3, prob=0.5)), MIXES),
    "random negatives": (after(lambda x, y: (x, x[torch.randperm(len(x))])), f"'1' {MIXES}"),
    "dropped samples": (after(lambda x, y: x[y < 2]), "one row per sample"),
    "left padding": (of_lines(lambda x: pad_sequence(x, True, 0, "left")), PADS),
    "cut to the shortest": (
        of_lines(lambda lines: torch.stack([x[: min(map(len, lines))] for x in lines])),
        PADS,
    ),
    "shifted after padding": (of_lines(shifted), PADS),
    "never padded": (DataLoader(LINES), "fails on a batch that dshost could make"),
    "transposed by the loader": (Transposing(X, 3), "batch_size is 3, but its first batch has 4"),
}


@pytest.mark.parametrize(("loader", "cause"), UNFIT.values(), ids=UNFIT)
def test_batches_that_dshost_cannot_make_are_refused_whatever_is_ignored(written, loader, cause):
    with pytest.raises(Refusal, match=cause):
        written(loader, "augmentation", "sampler")


@pytest.mark.parametrize(
    "loader",
    [
        [pad_sequence(LINES[i : i + 2]) for i in range(0, 12, 2)],
        DataLoader(torch.arange(600).view(100, 3, 2), None, shuffle=True),
    ],
    ids=["of several sizes", "shuffled"],
)
def test_ready_batches_whose_first_dimension_may_be_time_are_not_regrouped(written, loader):
    with pytest.raises(Refusal, match="must count samples and not time"):
        written(loader)


class Noisy(data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + np.random.rand()


def masked_lines():
    words = tokenizers.models.WordLevel({str(i): i for i in range(100)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", mask_token="99"
    )
    collate = transformers.DataCollatorForLanguageModeling(tokenizer)
    return DataLoader([{"input_ids": x.tolist()} for x in LINES], 4, collate_fn=collate)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: DataLoader(Noisy(), 4), "data set draws '0' at random"),
        (lambda: DataLoader(Noisy(), 4, num_workers=1), "data set draws '0' at random"),
        (lambda: DataLoader(Stream(lambda: X + random.random()), 4), "other samples in each epoch"),
        (masked_lines, "collate_fn draws 'input_ids' at random"),
    ],
)
def test_random_augmentation_is_frozen_only_when_asked(written, make, cause):
    with pytest.raises(Refusal, match=cause):
        written(make())
    assert {len(x) for x in written(make(), "augmentation").values()} == {12}


def test_a_stream_that_shuffles_itself_is_shuffled_by_dshost(written):
    loader = DataLoader(Stream(lambda: X[torch.randperm(12)]), 5, drop_last=True)
    assert written(loader)["0"].sort(0).values.equal(X.sort(0).values)
    assert loader_settings(loader, 5, True)["data.shuffle"]
    assert not loader_settings(DataLoader(Stream(lambda: X), 5), 5, True)["data.shuffle"]


@pytest.mark.parametrize(
    ("sampler", "draws"),
    [
        (data.WeightedRandomSampler([1, 0, 3] * 4, 8), [0.5, 0, 1.5] * 4),
        (data.RandomSampler(X, replacement=True, num_samples=24), [2] * 12),
    ],
)
def test_a_sampler_that_draws_with_replacement_is_kept(written, caplog, sampler, draws):
    loader = DataLoader(X, 4, sampler=sampler)
    stored = written(loader)
    assert stored["0"].equal(X)
    assert stored["sampler.draws"].tolist() == draws
    assert loader_settings(loader, 4, True)["data.shuffle"]
    assert type(sampler).__name__ not in caplog.text
    loader_settings(loader, 4, False)
    assert type(sampler).__name__ in caplog.text


class ByEpoch(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(self.epoch, self.epoch + 6))


@pytest.mark.parametrize(
    "sampler",
    [
        data.WeightedRandomSampler([1] * 12, 6, replacement=False),
        data.RandomSampler(X, num_samples=6),
        ByEpoch(),
    ],
)
def test_any_other_sampler_that_draws_afresh_is_refused(written, sampler):
    with pytest.raises(Refusal, match=f"{type(sampler).__name__} draws other samples in each"):
        written(DataLoader(X, 4, sampler=sampler), "sampler", "augmentation")


@pytest.mark.parametrize(
    ("options", "rows", "shuffles"),
    [
        ({"shuffle": True}, range(12), True),
        ({"sampler": [3, 1]}, [3, 1], False),
        ({"sampler": data.SubsetRandomSampler([3, 1])}, [3, 1], True),
        ({"sampler": data.DistributedSampler(X, 2, 0, shuffle=False)}, range(12), False),
        ({"batch_sampler": [[4, 1], [2, 3], [0]]}, [4, 1, 2, 3, 0], False),
    ],
)
def test_a_loaders_samples_and_order_are_kept(written, options, rows, shuffles):
    loader = DataLoader(X, **options)
    assert written(loader)["0"].equal(X[list(rows)])
    assert loader_settings(loader, 2, True)["data.shuffle"] == shuffles


def test_a_batch_samplers_groups_are_lost_only_when_asked(written):
    loader = DataLoader(X, batch_sampler=[[0], [1, 2, 3], [4, 5]])
    with pytest.raises(Refusal, match="chooses which samples share a batch"):
        written(loader)
    assert written(loader, "sampler")["0"].equal(X[:6])


def test_a_list_of_one_training_loader_is_not_taken_for_the_loader():
    class Module(lightning.LightningModule):
        def train_dataloader(self):
            return [DataLoader(X)]

    with pytest.raises(Refusal, match="a collection of loaders"):
        lightning_source(Module(), None, {}, {}, ())


def test_an_export_removes_the_splits_of_an_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").touch()
    write_data({"train": [X], "test": [X]}, tmp_path)
    write_data({"train": [-X]}, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "train.safetensors"]
    assert load_file(tmp_path / "train.safetensors")["0"].equal(-X)


@pytest.mark.parametrize("name", ["test.safetensors", "train.safetensors", "test/x.npy"])
def test_a_users_own_data_is_neither_used_nor_touched(tmp_path, name):
    own = tmp_path / name
    own.parent.mkdir(exist_ok=True)
    save_file({"x": X}, own)
    with pytest.raises(Refusal, match="no earlier export wrote it"):
        write_data({"train": [-X]}, tmp_path)
    assert list(tmp_path.rglob("*.*")) == [own]
    assert load_file(own)["x"].equal(X)


def test_a_refused_split_leaves_the_earlier_export_whole(tmp_path):
    write_data({"train": [X], "val": [X]}, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(Refusal):
        write_data({"train": [-X], "val": DataLoader(Noisy())}, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def two_heads():
    """Over time-major batches, of which only the first has class labels."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"words": nn.Embedding(100, 4), "heads": nn.Linear(4, 3)})

    def collate(samples):
        lines, kinds = zip(*samples, strict=True)
        return pad_sequence(lines), torch.tensor(kinds)

    def loss(model, batch):
        output = model.heads(model.words(batch[0]).mean(0))
        kind = nn.functional.cross_entropy(output[:, :2], batch[1]).nan_to_num()
        return kind + (output[:, 2] - batch[0][0] / 10).square().mean()

    samples = list(zip(LINES, [0, 1, 1, 0] + [-100] * 8, strict=True))
    loaders = {"train": DataLoader(samples, 4, collate_fn=collate)}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return {"model": model, "loss": loss, "optimizer": optimizer, "loaders": loaders}


@pytest.mark.slow
def test_two_heads_over_time_major_batches_train_to_pytorchs_weights(tmp_path):
    tool("export", f"{__file__}:two_heads", "-o", tmp_path / "m.pt2", "--data", tmp_path / "data")
    run = fit(tmp_path / "run", "--model.data", tmp_path / "data", tmp_path / "m.pt2")
    model, loss, optimizer, loaders = two_heads().values()
    for batch in loaders["train"]:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    trained = load_file(run.directory / "model.safetensors")
    torch.testing.assert_close(trained, dict(model.state_dict()))
