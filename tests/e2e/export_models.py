"""Models as their authors would write them, for dshost-export. Each compiled step costs many
seconds, so each model holds many features."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


def points(count, seed):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


def perceptron():
    import lightning
    from torch.nn.utils import prune

    class Perceptron(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters()
            self.frozen = nn.Linear(6, 16).requires_grad_(False)
            self.first = prune.l1_unstructured(nn.Linear(16, 16), "weight", 0.25)
            self.second, self.third = nn.Linear(16, 16), nn.Linear(16, 16)
            self.third.weight = self.second.weight
            self.twins = nn.ParameterList(torch.zeros(16) for _ in range(2))  # of equal gradients
            self.unused = nn.Parameter(torch.ones(2))
            self.head = nn.Linear(16, 3)
            self.register_buffer("centre", torch.zeros(16))
            self.register_buffer("batches", torch.tensor(0))
            self.register_buffer("scale", torch.linspace(0.5, 2, 6), persistent=False)
            self.register_buffer("dropout", torch.tensor(0.0))  # a test turns it on with 1

        def forward(self, x):
            h = self.first(self.frozen(x * self.scale)).tanh() + (self.twins[0] + self.twins[1])
            if self.training:
                self.centre = 0.9 * self.centre + 0.1 * h.detach().mean(0)
                self.batches += 1
            branches = (
                functional.dropout(f(h), 0.4, self.training) for f in (self.second, self.third)
            )
            h = torch.lerp(self.third(self.second(h).tanh()), sum(branches), self.dropout)
            return self.head(h)

        def training_step(self, batch, batch_idx):
            x, y = batch
            logits = self(x)
            anneal = torch.clamp(torch.as_tensor(self.global_step) / 10, max=1)
            loss = functional.cross_entropy(logits, y) + 0.01 * anneal * logits.square().mean()
            self.log("train_loss", loss)
            self.log_dict({"train_acc": (logits.argmax(1) == y).sum() / len(y)})
            return {"loss": loss}

        def validation_step(self, batch, batch_idx):
            logits = self(batch[0])
            self.log("val_loss", functional.cross_entropy(logits, batch[1]).item())
            self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

        def predict_step(self, batch):
            # For one sample, squeeze() takes the batch's dimension too, and the last one moves.
            logits = self(batch[0])
            return {
                "logits": logits,
                "shares": logits[:, :1].squeeze().softmax(-1).view(-1) * logits.squeeze().dim(),
            }

        def configure_optimizers(self):
            body = [self.first.weight_orig, self.second.weight, self.unused]
            groups = [
                {"params": body, "weight_decay": 0.1},
                {
                    "params": [self.first.bias, self.second.bias, *self.twins],
                    "weight_decay": 0,
                    "lr": 0.02,
                },
                {"params": self.head.parameters(), "weight_decay": 0.3, "betas": (0.8, 0.9)},
            ]
            optimizer = torch.optim.AdamW(groups, 0.01)
            schedule = torch.optim.lr_scheduler.OneCycleLR(
                optimizer, [0.01, 0.02, 0.03], total_steps=24, cycle_momentum=False
            )
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def train_dataloader(self):
            return DataLoader(points(33, 1), 8)  # the last batch is of one sample

        def val_dataloader(self):
            return DataLoader(points(17, 2), 8)

        def predict_dataloader(self):
            return DataLoader(points(9, 3), 8)

    torch.manual_seed(0)
    return Perceptron()


def normalised():
    """A batch norm over features, which cannot train on one sample; and no validation."""
    import lightning

    class Normalised(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)
            )

        def training_step(self, batch):
            return functional.cross_entropy(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Points(lightning.LightningDataModule):
        def setup(self, stage):
            self.points = points(33, 1)

        def train_dataloader(self):
            return DataLoader(self.points, 8, drop_last=True)

    torch.manual_seed(0)
    return {"model": Normalised(), "datamodule": Points()}


def reader():
    """Recurrent layers over lines of many lengths, distributions, and questions for the Trainer."""
    import lightning
    from torch.distributions import Beta, Normal, kl_divergence

    class Reader(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 4)
            self.lstm = nn.LSTM(4, 3, batch_first=True, bidirectional=True)
            self.gru = nn.GRU(6, 6, batch_first=True)
            self.register_buffer("noise", torch.tensor(0.0))  # the draws are made, but not used

        def training_step(self, batch):
            states, _ = self.lstm(self.embed(batch[0]))
            centre, spread = self.gru(states)[1][0].chunk(2, 1)
            posterior = Normal(centre, spread.exp())
            draws = posterior.rsample() * Beta(spread.exp(), 2.0).rsample()
            error = functional.cross_entropy(4 * centre + self.noise * draws, batch[1])
            return error + kl_divergence(posterior, Normal(0, 1)).mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.trainer.model.parameters(), 0.3)
            steps = self.trainer.estimated_stepping_batches
            cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
            return [optimizer], [{"scheduler": cosine, "interval": "step"}]

    def collate(lines):
        return nn.utils.rnn.pad_sequence(lines, True), torch.stack([x[0] % 3 for x in lines])

    class Lines(lightning.LightningDataModule):
        def train_dataloader(self):
            random = torch.Generator().manual_seed(1)
            lengths = [n for n in (5, 1, 9, 2) for _ in range(4)] + [40]
            lines = [torch.randint(1, 9, (n,), generator=random) for n in lengths]
            return DataLoader(lines, 4 // self.trainer.world_size, collate_fn=collate)

    torch.manual_seed(0)
    return {"model": Reader(), "datamodule": Lines()}


def classifier(model, side, rate):
    random = torch.Generator().manual_seed(1)
    images = torch.randn(13, 3, side, side, generator=random)
    loader = DataLoader(TensorDataset(images, torch.randint(10, (13,), generator=random)), 4)
    return {
        "model": model,
        "loss": lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
        "optimizer": torch.optim.SGD(model.parameters(), rate, 0.5, weight_decay=1e-4),
        "loaders": {"train": loader},
    }


def small_resnet():
    from timm.models.resnet import BasicBlock, ResNet

    torch.manual_seed(0)
    model = ResNet(BasicBlock, (2,), 10, channels=(8,))
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    return classifier(model, 16, 0.01)


def resnet18():
    import timm

    torch.manual_seed(0)
    return classifier(
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10), 96, 1e-4
    )


def pad_lines(lines):
    def padded(rows, value):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    masks = [torch.ones_like(line) for line in lines]
    return {
        "input_ids": padded(lines, 0),
        "attention_mask": padded(masks, 0),
        "labels": padded(lines, -100),
    }


def language_model(model, rate):
    from transformers import get_linear_schedule_with_warmup

    random = torch.Generator().manual_seed(1)
    lines = [torch.randint(1, 50, (3 + 5 * i % 11,), generator=random) for i in range(13)]
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": get_linear_schedule_with_warmup(optimizer, 2, 20),
        "loaders": dict.fromkeys(("train", "val"), DataLoader(lines, 4, collate_fn=pad_lines)),
    }


NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def small_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, **NO_DROPOUT, bos_token_id=0, eos_token_id=0)
    return language_model(GPT2LMHeadModel(config).eval(), 0.01)


def distilgpt2():
    from transformers import GPT2LMHeadModel

    return language_model(
        GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", **NO_DROPOUT), 1e-4
    )
