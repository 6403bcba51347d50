"""What `check` replaces: import transformers, then build the model on the meta device and shard it."""

import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

source, architecture, devices = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=devices)
with torch.device("meta"):
    model = getattr(transformers, architecture)._from_config(transformers.AutoConfig.from_pretrained(source))
mesh = dist.init_device_mesh("cpu", (devices,))
for block in model.get_decoder().layers:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)
