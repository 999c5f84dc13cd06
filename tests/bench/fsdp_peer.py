"""Trains a GPT-2 under PyTorch's FSDP on the CPU, and prints one JSON line. Start it with torchrun.

usage: fsdp_peer.py LAYERS WIDTH STEPS
"""

import json
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

TOKENS = 128


def main() -> None:
    layers, width, steps = map(int, sys.argv[1:])
    dist.init_process_group("gloo")
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    shape = {"n_layer": layers, "n_embd": width, "n_head": width // 64, "n_positions": TOKENS}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config.from_dict({"vocab_size": 256, "use_cache": False} | shape | no_dropout)
    model = GPT2LMHeadModel(config)
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        tokens = torch.randint(256, (1, TOKENS))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(json.dumps({"seconds": seconds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
