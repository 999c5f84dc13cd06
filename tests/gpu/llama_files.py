"""The two folders that `dshost llama` reads, made without transformers or a tokenizer."""

import json
from dataclasses import dataclass

import torch
from launch import likely_low_tokens, write_tensor

ROPE_BASE, EPSILON = 500000, 1e-5


@dataclass(frozen=True)
class LlamaShape:
    layers: int
    width: int
    heads: int
    key_heads: int
    inner_width: int
    vocab: int
    # The documents of each row. Each is longer than all later ones together, so that packing by
    # best fit, longest first, puts them back into these very rows.
    lengths: tuple

    @property
    def context(self):
        return sum(self.lengths)

    @property
    def head_size(self):
        return self.width // self.heads

    def flops_per_sample(self):
        """As dshost's llama counts them: attention is causal, and stays within each document."""
        layer = 2 * (self.heads + self.key_heads) * self.head_size + 3 * self.inner_width
        products = 6 * (self.layers * layer + self.vocab) * self.width * self.context
        return products + 6 * self.layers * self.width * sum(each**2 for each in self.lengths)

    def flags(self, model, data):
        """For a constant rate, with neither weight decay nor validation."""
        job = ["llama", "--model.from", model, "--model.data", data, "--model.val-fraction=0"]
        job += ["--model.context", self.context, "--optim.weight-decay=0"]
        return [*job, "--sched.name=constant", "--sched.warmup=0"]

    def write_model(self, folder, **changes):
        """A folder without weights."""
        config = {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "intermediate_size": self.inner_width,
            "vocab_size": self.vocab,
            "rope_theta": ROPE_BASE,
            "rms_norm_eps": EPSILON,
            "tie_word_embeddings": True,
        }
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config | changes))

    def write_rows(self, folder, count):
        """Returns the rows' inputs, targets and positions, and the lengths of their documents."""
        documents = write_documents(folder, self.lengths * count, self.vocab)
        parts = [(each[:-1], each[1:], torch.arange(len(each) - 1)) for each in documents]
        rows = [torch.cat(part).view(count, self.context) for part in zip(*parts, strict=True)]
        return *rows, torch.tensor(self.lengths).repeat(count, 1)


def write_documents(folder, lengths, vocabulary):
    """Texts as dshost-tokenize writes them, each with a last token that is only a target."""
    sizes = torch.tensor(lengths) + 1
    tokens = likely_low_tokens(int(sizes.sum()), vocabulary)
    folder.mkdir(parents=True)
    write_tensor(folder / "train.tokens", tokens, torch.int32)
    write_tensor(folder / "train.ends", sizes.cumsum(0), torch.int64)
    write_tensor(folder / "pieces.bytes", ord("a") + torch.arange(vocabulary) % 26, torch.uint8)
    write_tensor(folder / "pieces.ends", torch.arange(vocabulary) + 1, torch.int64)
    counts = {"documents": len(lengths), "tokens": len(tokens), "trained_tokens": sum(lengths)}
    description = {"format": 1, "kind": "text", "vocabulary": vocabulary, "stop_tokens": []}
    (folder / "dataset.json").write_text(json.dumps(description | {"splits": {"train": counts}}))
    return tokens.split(sizes.tolist())
