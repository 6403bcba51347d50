import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.profiler import ProfilerActivity, profile

from shardplan import clip_grad_norm


def with_gradient(gradient):
    parameter = torch.nn.Parameter(torch.zeros_like(gradient))
    parameter.grad = gradient.clone()
    return parameter


def mixed_layout(dtype=torch.float32):
    """Whole gradients, and parameters that hold them on three meshes, with copies and an empty shard."""
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    line = init_device_mesh("cpu", (4,))
    layouts = [
        ((6, 4), square, [Replicate(), Shard(0)]),
        ((4, 6), square, [Shard(1), Shard(0)]),
        ((5,), square["outer"], [Shard(0)]),
        ((2, 3), line, [Shard(0)]),
        ((3,), line, [Replicate()]),
        ((7,), None, None),
    ]
    torch.manual_seed(0)
    wholes = [torch.randn(shape).to(dtype) for shape, *_ in layouts]
    parts = [
        distribute_tensor(whole, *rest) if rest[0] else whole for whole, (_, *rest) in zip(wholes, layouts, strict=True)
    ]
    return wholes, list(map(with_gradient, parts))


def whole_gradient(parameter):
    return parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad


@pytest.mark.ranks(4)
@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("order", [0.5, 1, 2, 3, 200, math.inf])
def test_each_element_counts_once_and_all_get_one_coefficient(order, foreach):
    wholes, parameters = mixed_layout()
    expected = torch.cat([whole.flatten() for whole in wholes]).double().norm(order).item()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        norm = clip_grad_norm(parameters, 0.5, order, foreach=foreach)
    assert all_reduce.call_count == 1
    assert norm.item() == pytest.approx(expected, rel=1e-5)
    for whole, parameter in zip(wholes, parameters, strict=True):
        torch.testing.assert_close(whole_gradient(parameter), whole * 0.5 / expected, rtol=1e-5, atol=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("max_norm", [0, 1000])
def test_gradients_stay_when_measuring_or_under_the_limit(max_norm):
    wholes, parameters = mixed_layout(torch.bfloat16)
    expected = torch.cat([whole.flatten() for whole in wholes]).double().norm().item()
    assert clip_grad_norm(parameters, max_norm).item() == pytest.approx(expected, rel=1e-6)
    assert all(map(torch.equal, wholes, map(whole_gradient, parameters)))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("order", [2, "inf"])
def test_a_nan_on_one_rank_is_seen_by_all_and_does_not_spread(order):
    wholes, parameters = mixed_layout()
    if dist.get_rank() == 3:
        parameters[1].grad.to_local()[0, 0] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm(parameters, 1, order, error_if_nonfinite=True)
    assert not clip_grad_norm(parameters, 1, order).isfinite()
    assert torch.equal(whole_gradient(parameters[0]), wholes[0])


def test_no_host_sync_and_no_fp32_copy():
    parameter = with_gradient(torch.full((2**22,), 0.5, dtype=torch.bfloat16))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        norm = clip_grad_norm(parameter, 1.0)
    assert norm.item() == 1024
    assert max(event.self_cpu_memory_usage for event in trace.events()) < parameter.numel()
    # A meta tensor has no value, so any read on the host would raise.
    assert clip_grad_norm(with_gradient(torch.zeros(4, device="meta")), 1.0).is_meta


def test_takes_a_module_and_tolerates_missing_gradients():
    module = torch.nn.Linear(2, 1)
    assert clip_grad_norm(module, 1.0).item() == 0
    module.weight.grad = torch.tensor([[3.0, 4.0]])
    assert clip_grad_norm(module, 1.0).item() == 5
    assert module.weight.grad.norm().item() == pytest.approx(1)
    with pytest.raises(ValueError, match="norm_type"):
        clip_grad_norm(module, 1.0, 0)
