"""Times `clip_grad_norm` beside the usual method: fp32 copies of the gradients, and a reduction for each group.

torchrun --standalone --nproc-per-node 2 -m benchmarks.clip
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shardplan import clip_grad_norm


def parameter(mesh, *local_shape):
    def tensor():
        part = torch.randn(local_shape, dtype=torch.bfloat16, device=mesh.device_type)
        return DTensor.from_local(part, mesh, [Shard(0)] * mesh.ndim)

    weight = torch.nn.Parameter(tensor())
    weight.grad = tensor()
    return weight


def by_groups(groups, max_norm):
    total = 0
    for parameters, mesh in groups:
        copies = [each.grad.to_local().float() for each in parameters]
        squares = torch.stack(torch._foreach_norm(copies)).square().sum()
        for axis in range(mesh.ndim):
            dist.all_reduce(squares, group=mesh.get_group(axis))
        total = total + squares
    for parameters, _ in groups:
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total.sqrt())
    return total.sqrt()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    # One rank's share of a mixture of experts with 1.3 B parameters, at half its depth.
    for name, default in (("layers", 12), ("hidden", 1024), ("width", 512), ("experts", 32), ("repeats", 9)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    dist.init_process_group("gloo" if given.device == "cpu" else "nccl")
    ranks, hidden, layers = dist.get_world_size(), given.hidden, range(given.layers)
    dense_mesh, expert_mesh = init_device_mesh(given.device, (ranks,)), init_device_mesh(given.device, (1, ranks))
    dense = [parameter(dense_mesh, hidden // ranks, *rest) for _ in layers for rest in ((), (), *[(hidden,)] * 3)]
    experts = [
        parameter(expert_mesh, given.experts // ranks, each * given.width, hidden) for _ in layers for each in (1, 2)
    ]
    methods = {
        "shardplan": lambda limit: clip_grad_norm(dense + experts, limit),
        "fp32 copies": lambda limit: by_groups([(dense, dense_mesh), (experts, expert_mesh)], limit),
    }
    seconds = {name: [] for name in methods}
    for _ in range(given.repeats):
        for name, method in methods.items():
            limit = 0.9 * clip_grad_norm(dense + experts, 0).item()
            started = time.perf_counter()
            norm = method(limit).item()
            seconds[name].append(time.perf_counter() - started)
            assert abs(0.9 * norm / limit - 1) < 0.01
    ours, theirs = map(statistics.median, seconds.values())
    if dist.get_rank() == 0:
        print(f"shardplan {ours * 1e3:.0f} ms, fp32 copies {theirs * 1e3:.0f} ms: {theirs / ours:.1f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
