"""What the compiler decides about quantised experts, 8 bits and QLoRA under tensor parallelism. No torch."""

import math

import pytest

from shardplan import compile_plan
from shardplan.compiler.compile import resolve_job
from shardplan.compiler.search.space import layer_splits, usual_meshes
from shardplan.schemas.mesh import Axis
from shardplan.schemas.spec import Spec
from tests.compiler.graphs import decoder, job

QLORA = {"scheme": "qlora", "rank": 2}
SIZES = {"hidden": 256, "width": 1024}


def plan_of(adapter, parallel=None, **fields):
    return compile_plan(job(parallel, adapter=adapter), decoder(**SIZES | fields)).unwrap()


def packed(plan, dims):
    return [each for each in plan.layout.parameters if len(each.unpacked or ()) == dims]


@pytest.mark.parametrize(("options", "bits"), [({}, 4.13), ({"bits": 8}, 8.08)])
def test_experts_are_quantised_one_by_one_and_split_by_expert(options, bits):
    plan = plan_of(QLORA | options, {"shard": 4, "expert": 2}, experts=8)
    experts = packed(plan, dims=3)
    assert [each.origin.base_name for each in experts] == list(plan.adapters[0].quantized_experts) != []
    for each in experts:
        assert [(split.axis, split.dim) for split in each.splits] == [(Axis.EXPERT, 0), (Axis.EXPERT_SHARD, 0)]
        assert 8 * each.elements / math.prod(each.unpacked) == pytest.approx(bits, abs=0.06)
    assert "mostly-unquantized" not in [each.code for each in plan.diagnostics]


def test_only_adapted_experts_are_targets():
    options = QLORA | {"quantize": "targets"}
    assert not packed(plan_of(options | {"targets": ["attention"]}, experts=8), dims=3)
    (lora,) = plan_of(options | {"targets": ["mlp_fc2"]}, experts=8).adapters
    assert lora.quantized_experts == lora.experts != ()


def test_the_job_id_follows_the_maths_and_not_the_layout():
    def job_id(options, parallel=None, experts=8):
        return plan_of(QLORA | options, parallel, experts=experts).job_id

    assert len({job_id({}), job_id({"quantize_experts": False}), job_id({"bits": 8})}) == 3
    assert job_id({}) == job_id({}, {"tensor": 2, "expert": 2})
    assert job_id({}, experts=0) == job_id({"quantize_experts": False}, experts=0)


def test_keeping_experts_that_the_model_lacks_needs_no_remark():
    """An imported recipe says so whatever its model is."""
    assert plan_of(QLORA | {"quantize_experts": False}).diagnostics == ()


def test_training_quantised_experts_names_the_key():
    adapters = [QLORA | {"targets": ["attention"]}, {"scheme": "selective", "targets": ["experts"]}]
    (error,) = compile_plan(job(adapter=adapters), decoder(experts=8)).failure()
    assert "quantize_experts: false" in error.hint


def test_tensor_parallelism_gives_each_rank_its_own_bytes():
    for each in packed(plan_of(QLORA, {"tensor": 2}), dims=2):
        assert [(split.axis, split.dim) for split in each.splits] == [(Axis.TENSOR, 0)]
        # Each shard of the attention's output layer has 16 columns, and so a scale for every 16 values.
        assert 8 * each.elements / math.prod(each.unpacked) == (6 if "o_proj" in each.name else 4.5)


def test_auto_weighs_tensor_parallelism():
    spec = Spec(**job({"shard": 2}, adapter=QLORA).fields_except("parallel"))
    lock = decoder(**SIZES)
    (split,) = (each for each in layer_splits(resolve_job(spec, lock).unwrap()) if each.tensor == 2)
    (found,) = usual_meshes(split, replicas=True)
    assert compile_plan(Spec(**spec.fields_except("parallel"), parallel=found), lock).value_or(None)
