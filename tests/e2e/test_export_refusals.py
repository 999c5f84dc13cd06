"""What dshost-export cannot carry is refused at the user's line, before anything is compiled."""

import itertools
import linecache
import random

import lightning
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from dshost.export import Refusal, export, graphs
from export_models import points
from exports import tool

CALLS = []


class Base(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.count, self.outputs, self.hidden = 0, [], torch.zeros(3)
        self.register_buffer("volatile", torch.zeros(()), persistent=False)

    def training_step(self, batch, batch_idx):
        logits = self.layer(batch[0])
        changed = self.meddle(logits, batch[1], batch_idx)
        return functional.cross_entropy(logits if changed is None else changed, batch[1])

    def meddle(self, logits, y, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(points(16, 0), 8)


class Compiling(Exception):
    pass


@pytest.fixture(autouse=True)
def stop_at_the_compiler(monkeypatch):
    def stop(*_):
        raise Compiling

    monkeypatch.setattr(graphs, "build", stop)


def refusal(model, folder, **arguments):
    with pytest.raises(Refusal) as caught:
        export(model, folder / "model.pt2", **arguments)
    assert list(folder.iterdir()) == []
    return caught.value


def with_methods(**methods):
    return type("Module", (Base,), methods)()


def branches_on_a_value(self, logits, y, batch_idx):
    if logits.sum() > 0:  # depends on the values
        return -logits


def branches_on_the_step(self, logits, y, batch_idx):
    if self.global_step < 10:  # depends on the values
        return -logits


def branches_on_the_batch_size(self, logits, y, batch_idx):
    if logits.shape[0] > 4:  # depends on the batch size
        return -logits


def loops_over_samples(self, logits, y, batch_idx):
    return torch.stack([logits[i] for i in range(len(y))])  # depends on the batch size


def uses_the_batch_index(self, logits, y, batch_idx):
    if batch_idx % 2:  # batch_idx does not exist
        return -logits


def uses_the_logger(self, logits, y, batch_idx):
    self.logger.experiment.add_histogram("logits", logits)  # self.logger does not exist


def uses_the_trainer(self, logits, y, batch_idx):
    return logits / self.trainer.callback_metrics["top"]  # trainer.callback_metrics does not exist


def packs(self, logits, y, batch_idx):
    nn.utils.rnn.pack_padded_sequence(logits, y.sign() + 1, True, False)  # the padded batch


def uses_numpy(self, logits, y, batch_idx):
    return logits + torch.from_numpy(y.numpy())[:, None]  # cannot be traced


def counts(self, logits, y, batch_idx):
    self.count += 1  # changes self.count


def collects(self, logits, y, batch_idx):
    self.outputs.append(logits.detach())  # changes self.outputs


def collects_globally(self, logits, y, batch_idx):
    CALLS.append(1)  # changes the global CALLS


def carries_state(self, logits, y, batch_idx):
    logits = logits + self.hidden
    self.hidden = logits.detach().mean(0)  # changes self.hidden
    return logits


def changes_a_buffer_that_is_not_saved(self, logits, y, batch_idx):
    self.volatile.add_(1)  # changes self.volatile


def changes_a_parameter(self, logits, y, batch_idx):
    self.layer.bias.data.clamp_(min=1)  # changes the trained parameter 'layer.bias'


def draws_in_python(self, logits, y, batch_idx):
    return logits * random.random()  # draws from Python's


def updates_a_metric(self, logits, y, batch_idx):
    self.accuracy.update(logits, y)  # torchmetrics object


def logs_a_metric(self, logits, y, batch_idx):
    self.log("accuracy", self.accuracy)  # torchmetrics object


def logs_a_maximum(self, logits, y, batch_idx):
    self.log("top", logits.max(), reduce_fx="max")  # not reduced by its mean


def logs_two_values_as_one(self, logits, y, batch_idx):
    self.log("top", logits.max())
    self.log("train_top", logits.mean())  # would replace another value


def fails(self, logits, y, batch_idx):
    return logits @ logits  # fails in plain PyTorch


@pytest.mark.parametrize(
    "meddle",
    [
        *(branches_on_a_value, branches_on_the_step, branches_on_the_batch_size),
        *(loops_over_samples, uses_the_batch_index, uses_the_logger, uses_the_trainer, uses_numpy),
        *(counts, collects, collects_globally, carries_state, changes_a_buffer_that_is_not_saved),
        *(changes_a_parameter, draws_in_python, updates_a_metric, logs_a_metric, logs_a_maximum),
        *(logs_two_values_as_one, packs, fails),
    ],
)
def test_a_step_is_refused_at_the_line_at_fault(tmp_path, meddle):
    """The comment on that line is part of the message."""
    refused = refusal(with_methods(meddle=meddle), tmp_path)
    assert refused.line.file == __file__
    code, _, reason = linecache.getline(__file__, refused.line.number).strip().partition("  # ")
    place, quoted, advice = str(refused).splitlines()
    assert place.startswith(f"{__file__}:{refused.line.number}: ")
    assert code in quoted
    assert reason
    assert reason in place + advice


def test_an_attribute_that_each_step_writes_before_reading_is_no_state(tmp_path):
    def remembers(self, logits, y, batch_idx):
        self.latest = logits
        return self.latest * 2

    with pytest.raises(Compiling):
        export(with_methods(meddle=remembers), tmp_path / "model.pt2")


@pytest.mark.parametrize(
    "hook", ["on_train_epoch_end", "on_after_backward", "optimizer_step", "configure_callbacks"]
)
def test_a_hook_is_refused_unless_it_is_given_up(tmp_path, hook):
    def body(self, *_):
        pass

    refused = refusal(with_methods(**{hook: body}), tmp_path)
    assert f"--ignore {hook}" in str(refused)
    assert refused.line.number == body.__code__.co_firstlineno
    with pytest.raises(Compiling):
        export(with_methods(**{hook: body}), tmp_path / "model.pt2", ignore=[hook])


def test_an_attribute_that_eval_sets_is_no_state(tmp_path):
    def validation_step(self, batch):
        return self.layer(batch[0]).mean() * self.count

    def remember_mode(self, mode=True):
        self.count = self.count if mode == self.training else int(mode) + 1
        return nn.Module.train(self, mode)

    model = with_methods(train=remember_mode, validation_step=validation_step)
    with pytest.raises(Compiling):
        export(model, tmp_path / "model.pt2")


def test_state_in_a_closure_is_found_by_repeating_the_step(tmp_path):
    numbers = itertools.count(1)
    model = with_methods(meddle=lambda self, logits, *_: logits * next(numbers))
    assert "another result when it is repeated" in str(refusal(model, tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"max-epoch": 3}, "cannot set 'max-epoch'"), ({"max_steps": "many"}, "a positive int")],
)
def test_a_wrong_setting_is_refused(tmp_path, settings, message):
    assert message in str(refusal(Base(), tmp_path, settings=settings))


def test_manual_optimization_is_refused(tmp_path):
    model = Base()
    model.automatic_optimization = False
    assert "manual optimization" in str(refusal(model, tmp_path))


def test_a_hook_on_a_gradient_is_refused(tmp_path):
    model = Base()
    model.layer.bias.register_hook(torch.neg)
    assert "a hook on the gradient of 'layer.bias'" in str(refusal(model, tmp_path))


def test_a_weight_reached_around_its_module_is_refused(tmp_path):
    model = with_methods(meddle=lambda self, logits, *_: logits + self.penalised[0].sum())
    model.penalised = [model.layer.weight]
    assert "reaches 'layer.weight' through a reference" in str(refusal(model, tmp_path))


def test_16_bit_parameters_are_refused(tmp_path):
    assert "Call model.float()" in str(refusal(Base().bfloat16(), tmp_path))


def scheduled(make, **keys):
    def configure(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9)
        return [optimizer], [{"scheduler": make(self, optimizer), **keys}]

    return configure


@pytest.mark.parametrize(
    ("configure", "message"),
    [
        (lambda self: torch.optim.RMSprop(self.parameters()), "no optimizer like RMSprop"),
        (lambda self: torch.optim.Adam(self.parameters(), amsgrad=True), "lack amsgrad=True"),
        (lambda self: [torch.optim.SGD([x]) for x in self.parameters()], "exactly one optimizer"),
        (scheduled(lambda _, x: lr_scheduler.OneCycleLR(x, 1, 9)), "cycle_momentum=False"),
        (scheduled(lambda _, x: lr_scheduler.StepLR(x, 2), frequency=3), "frequency is not 1"),
        (scheduled(lambda m, x: lr_scheduler.StepLR(x, m.trainer.max_epochs)), "max-epochs=N"),
        (scheduled(lambda m, x: lr_scheduler.LambdaLR(x, lambda _: m.global_step)), "self.trainer"),
    ],
)
def test_an_optimizer_or_scheduler_without_its_like_is_refused(tmp_path, configure, message):
    refused = refusal(with_methods(configure_optimizers=configure), tmp_path)
    assert message in str(refused)
    assert refused.line.file == __file__


def plateau(**keys):
    return scheduled(lambda _, x: lr_scheduler.ReduceLROnPlateau(x), **keys)


def validates(self, batch):
    loss = self.layer(batch[0]).mean()
    self.log_dict({"val_loss": loss, "val/loss": loss})


@pytest.mark.parametrize(
    ("keys", "ignore", "message"),
    [
        ({"monitor": "train_loss"}, (), "watches 'train_loss', which no validation_step logs"),
        ({"monitor": "loss"}, (), "such as 'val_loss'"),
        ({"monitor": "val_loss"}, ["validation_step"], "no validation_step logs"),
        ({"monitor": "val_loss", "interval": "step"}, (), "count validations, not steps"),
    ],
)
def test_a_plateau_that_would_count_otherwise_is_refused(tmp_path, keys, ignore, message):
    model = with_methods(configure_optimizers=plateau(**keys), validation_step=validates)
    assert message in str(refusal(model, tmp_path, ignore=ignore))


def test_a_plateau_may_watch_any_name_that_validation_logs(tmp_path):
    configure = plateau(monitor="val/loss")
    model = with_methods(configure_optimizers=configure, validation_step=validates)
    with pytest.raises(Compiling):
        export(model, tmp_path / "model.pt2")


@pytest.mark.parametrize(
    ("meddle", "name"),
    [
        (lambda self, *_: self.decay.step(), "decay"),
        (lambda self, *_: self.log("lr", self.sgd.param_groups[0]["lr"]), "sgd"),
    ],
)
def test_a_step_that_reaches_for_its_optimizer_or_scheduler_is_refused(tmp_path, meddle, name):
    def configure(self):
        self.sgd = torch.optim.SGD(self.parameters(), 0.1)
        self.decay = lr_scheduler.StepLR(self.sgd, 5)
        return self.sgd

    refused = refusal(with_methods(configure_optimizers=configure, meddle=meddle), tmp_path)
    assert f"self.{name} does not exist" in str(refused)
    assert refused.line.number == meddle.__code__.co_firstlineno


def test_a_pretrained_part_that_stays_in_evaluation_mode_is_named(tmp_path, caplog):
    model = nn.Sequential(nn.Linear(6, 1), nn.Dropout().eval())
    with pytest.raises(Compiling):
        export(model, tmp_path / "m.pt2", example=torch.ones(4, 6), loss=lambda m, x: m(x).mean())
    assert "'1' is in evaluation mode" in caplog.text


def test_text_in_a_batch_is_refused_only_if_the_step_uses_it(tmp_path):
    batch = {"x": torch.ones(4, 6), "file": ["a", "b", "c", "d"]}
    with pytest.raises(Compiling):
        export(
            nn.Linear(6, 1),
            tmp_path / "model.pt2",
            example=batch,
            loss=lambda m, b: m(b["x"]).mean(),
        )
    refused = refusal(
        nn.Linear(6, 1),
        tmp_path,
        example=batch,
        loss=lambda m, b: m(b["x"]).mean() / len(b["file"]),
    )
    assert "the batch's 'file' does not exist" in str(refused)


def test_the_command_reports_a_refusal_with_status_2_and_no_traceback(tmp_path):
    source = tmp_path / "mon modèle.py"
    source.write_text(
        "\ufeffimport torch\r\n"
        "def make():\r\n"
        "    loss = lambda model, x: model(x).mean() if x.sum() else 0\r\n"
        "    return dict(model=torch.nn.Linear(2, 1), loss=loss, example=torch.ones(3, 2))\r\n"
    )
    stderr = tool("export", f"{source}:make", "-o", tmp_path / "model.pt2", status=2)
    assert f"dshost-export: error: {source}:3: what happens here depends on the values" in stderr
    assert "Traceback" not in stderr
    assert "It has: make" in tool("export", f"{source}:mak", "-o", tmp_path / "model.pt2", status=2)
