"""LightningModules for what the projects in tests/e2e/lightning_zoo do not do on a GPU.

Each function returns a project as their `make` does.
"""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

WIDTH, CLASSES = 32, 4


def loaders(*shape, **options):
    def loader(count, seed, shuffle=False):
        inputs = torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))
        data = TensorDataset(inputs, inputs.flatten(1)[:, :CLASSES].argmax(1))
        return DataLoader(data, 8, shuffle, **options)

    return {
        "train": loader(96, 1, shuffle=True),
        "val": loader(16, 2),
        "test": loader(16, 3),
        "predict": loader(20, 4),
    }


class Block(nn.Module):
    """Every operator that has a fused kernel."""

    def __init__(self, dropout):
        super().__init__()
        self.norm, self.last_norm = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.last_norm(x + self.dropout(self.down(F.gelu(self.up(self.norm(x))))))


class Classifier(L.LightningModule):
    def __init__(self, stem=None, dropout=0.1, optimizer=None):
        super().__init__()
        self.stem = stem or nn.Linear(8, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.make_optimizer = optimizer or (lambda each: torch.optim.SGD(each, 0.05, 0.5))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def plain(dropout=0.1):
    return {"model": Classifier(dropout=dropout), "loaders": loaders(8)}


def fused_adamw(parameters):
    return torch.optim.AdamW(parameters, 0.003, eps=1e-4, fused=True)


def with_a_fused_optimizer():
    return {"model": Classifier(optimizer=fused_adamw), "loaders": loaders(8)}


def compiled():
    made = plain()
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"
    return made | {"model": torch.compile(made["model"], backend=backend)}


class Penalised(Classifier):
    def training_step(self, batch):
        inputs = batch[0].requires_grad_()
        loss = self.loss(batch)
        (slope,) = torch.autograd.grad(loss, inputs, create_graph=True)
        return loss + 4 * slope.square().sum()


def penalised():
    return {"model": Penalised(), "loaders": loaders(8)}


class Checkpointed(Classifier):
    def forward(self, x):
        x = checkpoint(self.blocks[0], self.stem(x), use_reentrant=True)
        return self.head(checkpoint(self.blocks[1], x, use_reentrant=False))


def checkpointed():
    return {"model": Checkpointed(), "loaders": loaders(8)}


def convolutions(pooling):
    layers = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.GELU(), pooling]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, WIDTH))


def convolutional():
    model = Classifier(convolutions(nn.AvgPool2d(3)), optimizer=fused_adamw)
    return {"model": model.to(memory_format=torch.channels_last), "loaders": loaders(3, 6, 6)}


def pinned_by_workers():
    return {"model": Classifier(), "loaders": loaders(8, num_workers=2, pin_memory=True)}


def adaptively_pooled():
    return {"model": Classifier(convolutions(nn.AdaptiveAvgPool2d(2))), "loaders": loaders(3, 6, 6)}


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.lstm = nn.LSTM(8, WIDTH, num_layers=2, batch_first=True, dropout=dropout)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x.flip(1))[0][:, -1]


def recurrent(dropout=0.0):
    return {"model": Classifier(Recurrent(dropout)), "loaders": loaders(3, 8)}


class Tuner(L.LightningModule):
    """peft's LoRA on a tiny Llama, with gradient checkpointing."""

    def __init__(self):
        from peft import LoraConfig, get_peft_model
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = LlamaConfig(vocab_size=32, initializer_range=0.1, **sizes, **heads)
        base = LlamaForCausalLM(config)
        base.gradient_checkpointing_enable({"use_reentrant": False})
        lora = LoraConfig(r=4, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
        self.model = get_peft_model(base, lora)

    def training_step(self, batch):
        return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1)


def lora():
    steps = torch.randint(1, 3, (24, 128), generator=torch.Generator().manual_seed(1))
    return {"model": Tuner(), "loaders": {"train": DataLoader(steps.cumsum(1) % 32, 2, True)}}
