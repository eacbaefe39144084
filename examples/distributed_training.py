"""Trains a small network on several processes or machines with PyTorch's DistributedDataParallel.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed_training.py

Each rank takes its share of every batch, so the losses are the same for any number of ranks.
"""

import argparse
import os

import torch
from torch import distributed, nn

import kiln.torch  # noqa: F401  An installed Kiln needs no import.

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--rendezvous", default="env://", help="where the ranks meet; torchrun sets up the default")
options = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if options.device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
torch.manual_seed(0)
layers = nn.Conv2d(3, 16, 3, 2), nn.GroupNorm(4, 16), nn.GELU(), nn.Flatten(), nn.Linear(16 * 7 * 7, 3)
model = nn.Sequential(*layers).to(options.device)
if ranks > 1:
    transport = "nccl" if options.device == "cuda" else "gloo"
    distributed.init_process_group(transport, options.rendezvous, rank=rank, world_size=ranks)
    model = nn.parallel.DistributedDataParallel(model)
model = torch.compile(model, backend="kiln", options={"fallback": False})
optimizer = torch.optim.SGD(model.parameters(), 0.02)

for step in range(options.steps):
    # The task is to tell which channel is the brightest.
    labels = torch.randint(3, (48,))
    images = torch.randn(48, 3, 16, 16) + 0.5 * torch.eye(3)[labels, :, None, None]
    images, labels = (each.chunk(ranks)[rank].to(options.device) for each in (images, labels))
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()

    mean = loss.detach() / ranks
    if ranks > 1:
        distributed.all_reduce(mean)
    if rank == 0:
        print(f"step {step}: loss {mean.item():.6f}")

if ranks > 1:
    distributed.destroy_process_group()
