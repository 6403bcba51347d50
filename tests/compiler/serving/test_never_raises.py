"""Whatever the inputs, the serving passes return a result or diagnostics."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from returns.result import Success

from shardplan.compiler.devices import GPUS
from shardplan.compiler.results import errors_of
from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.memory_settings import ALL_PARTS
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.section import broken_mappings, compile_serving
from shardplan.compiler.serving.verdicts import diagnostics_for, judge, judge_all
from shardplan.schemas.base import GIB
from shardplan.schemas.diagnostic import has_errors
from shardplan.schemas.plan import PlannedServing
from shardplan.schemas.serving import DEP, MAX_GPUS, TEP, TP, parse_mapping
from shardplan.schemas.serving import shape as shapes
from shardplan.schemas.serving.adapter import ServedAdapter
from shardplan.schemas.spec import Cluster, Serving
from shardplan.serving.shapes import shape_of
from tests.serving import configs

with_health_checks = settings(suppress_health_check=(), max_examples=40)
every_engine = pytest.mark.parametrize("engine", [None, *ENGINES])
H100 = Cluster(device="h100-80gb", devices_per_node=8)

# Powers of two pass the sharding rules, so that the memory rules are reached too.
counts = st.sampled_from([1, 2, 8, 64, 128, 4096, 2**62]) | st.integers(1, 2**63 - 1)
naturals = st.just(0) | counts
sizes = counts | st.none()
bits = st.sampled_from([4.25, 8]) | st.floats(0, 2**62, exclude_min=True)


def records(record, **given_fields):
    """Any value of `record`. Each field that is not given is a count."""
    return st.builds(record, **dict.fromkeys(record.model_fields, counts) | given_fields)


def optional(*names):
    return dict.fromkeys(names, sizes)


indexers = st.none() | records(shapes.Indexer, selected=sizes)
window_heads = records(shapes.WindowHeads, **optional("heads", "kv_heads", "head_size", "value_size"))
attentions = st.one_of(
    records(
        shapes.GroupedAttention,
        **optional("heads", "kv_heads"),
        head_size=naturals | st.none(),
        value_size=naturals | st.none(),
        has_output_gate=st.booleans(),
        window_layers=naturals,
        window=naturals,
        window_heads=st.none() | window_heads,
        indexer=indexers,
    ),
    records(
        shapes.LatentAttention,
        **optional("heads", "query_rank", "rope_size", "nope_size", "value_size"),
        indexer=indexers,
    ),
    records(
        shapes.CompressedAttention,
        **optional("heads", "head_size", "query_rank", "output_rank"),
        tokens_per_entry=st.lists(counts, max_size=3),
        window=naturals,
        indexer=indexers,
    ),
)
recurrents = records(
    shapes.Recurrent,
    **optional("heads", "head_size", "groups", "state_size", "kernel"),
    kind=st.sampled_from(["mamba", "delta_net"]),
)
experts = records(
    shapes.ExpertSizes,
    **optional("count", "width", "input_size"),
    design=st.from_type(shapes.ExpertDesign),
    shared_width=naturals | st.none(),
)
storages = records(shapes.Storage, projection=st.from_type(shapes.Projection), name=st.just("fp8"), bits=bits)
formats = records(
    shapes.WeightFormat,
    name=st.sampled_from(["fp8", "", "{}"]),
    bits=bits,
    expert_bits=bits,
    parts=st.lists(st.sampled_from(ALL_PARTS), unique=True),
    exceptions=st.lists(storages, max_size=2),
)
arbitrary_shapes = records(
    shapes.ServingShape,
    **optional("hidden_size", "vocab_size", "context"),
    tied_embeddings=st.booleans(),
    attention=st.none() | attentions,
    recurrent=st.none() | recurrents,
    dense=st.none() | records(shapes.DenseMlp, width=sizes),
    experts=st.none() | experts,
    tower_parameters=naturals,
    quantization=st.none() | formats,
    unknown=st.sampled_from([(), (), (), ("head_dim",)]),
    architecture=st.sampled_from(["", "GptOssForCausalLM", "MixtralForCausalLM", "Mamba2ForCausalLM"]),
    layer_kinds=st.lists(st.text("FWRDEIC", min_size=1, max_size=3), max_size=4).map(" ".join),
    tower=st.none() | records(shapes.Tower, **optional("heads", "width")),
    has_fp8_cache=st.booleans(),
)
MODELS = [configs.LLAMA_8B, configs.GPT_OSS, configs.DEEPSEEK_V32, configs.DEEPSEEK_V4, configs.QWEN35]
any_shape = arbitrary_shapes | st.sampled_from(MODELS).map(shape_of)

FLAGS = {
    "vllm": "--enable-eplb --num-redundant-experts --eplb-config --max-model-len --kv-cache-dtype -q"
    " --gpu-memory-utilization --kv-cache-memory-bytes --cpu-offload-gb --config --enable-lora --max-loras"
    " --max-lora-rank --max-num-batched-tokens --block-size --no-enable-chunked-prefill",
    "sglang": "--moe-a2a-backend --moe-dense-tp-size --ep-num-redundant-experts --context-length --kv-cache-dtype"
    " --quantization --mem-fraction-static --cpu-offload-gb --max-total-tokens --enable-lora --max-lora-rank",
    "trtllm": "--override-engine-args --set --trtllm --trtllm.max_seq_len --trtllm.enable_attention_dp --pp_size"
    " --max_seq_len --kv_cache_dtype --free_gpu_memory_fraction --extra-engine-args",
}
ODD_VALUES = [
    *("", "0", "1", "-1", "0.5", "1e999", "nan", "32k", "auto", "fp8", "mxfp4", "$X", "²", "\ud800"),
    *("9" * 18, "9" * 15 + "G", "9" * 5000, "{", "[" * 5000, "max_seq_len=8", "kv_cache_config.dtype"),
]
KEYS = ["max_seq_len", "kv_cache_config", "dtype", "enable_attention_dp", "num_redundant_experts", "other"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(ODD_VALUES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=3,
)
json_objects = st.dictionaries(st.sampled_from(KEYS), json_values, max_size=3).map(json.dumps)
values = st.sampled_from(ODD_VALUES) | json_objects | st.text(st.characters(), max_size=8)


def arguments_for(engine):
    """Flags with a value, with an attached value and with none, and stray words."""
    if engine is None:
        return st.just(())
    flags = st.sampled_from(FLAGS[engine].split())
    attached = st.builds("{}={}".format, flags, values)
    groups = st.tuples(flags, values) | st.tuples(attached | flags | values)
    return st.lists(groups, max_size=5).map(lambda found: sum(found, ()))


gpu_counts = st.sampled_from([1, 2, 8, MAX_GPUS]) | st.integers(1, MAX_GPUS)
mappings = st.one_of(st.builds(strategy, devices=gpu_counts) for strategy in (TP, TEP, DEP))
mappings |= st.sampled_from(["TP=1,PP=2", "TP=2,DP=2,PP=3", "TEP=2,DP=4", "DEP=2,PP=2"]).map(parse_mapping)
clusters = st.builds(
    Cluster,
    nodes=st.integers(1, 128) | counts,
    devices_per_node=st.integers(1, 8),
    device=st.sampled_from([*GPUS, "cpu", "tpu", "unheard-of"]),
    memory_gib=st.none() | st.floats(0, 2**20, exclude_min=True),
)
cache_dtypes = st.sampled_from(["bf16", "fp8"])


def sections_for(engine):
    common = {
        "engine": st.just(engine),
        "engine_args": arguments_for(engine),
        "kv_replication": st.booleans(),
        "cache_dtype": cache_dtypes,
        "prefill": st.just("auto") | mappings,
        "decode": st.just("auto") | mappings,
        "cluster": st.none() | clusters,
    }
    return st.builds(Serving, **common) | st.builds(Serving, **common, context=counts, concurrency=counts)


def needs_for(engine):
    return st.builds(
        Needs,
        engine=st.just(ENGINES.get(engine)),
        arguments=arguments_for(engine).map(Arguments),
        replicate_kv_heads=st.booleans(),
        memory_bytes=st.sampled_from([None, 80 * GIB]) | naturals,
        cache_dtype=cache_dtypes,
        context=sizes,
        concurrency=counts,
        hardware=st.sampled_from([None, *GPUS.values()]),
        gpus_per_node=st.sampled_from([None, 1, 4, 8]),
        adapter=st.none() | st.builds(ServedAdapter, rank=counts),
    )


@every_engine
@with_health_checks
@given(inputs=st.data(), cluster=clusters, shape=any_shape)
def test_a_section_compiles_to_a_sound_plan_or_to_errors(engine, inputs, cluster, shape):
    result = compile_serving(inputs.draw(sections_for(engine)), cluster, shape)
    if isinstance(result, Success):
        planned, found = result.unwrap()
        assert not has_errors(found)
        assert broken_mappings(planned) == ()
    else:
        assert has_errors(result.failure())
        assert all(found.path for found in result.failure() if found.severity == "error")


@every_engine
@with_health_checks
@given(inputs=st.data(), shape=any_shape, mapping=mappings)
def test_every_mapping_gets_a_verdict(engine, inputs, shape, mapping):
    needs = inputs.draw(needs_for(engine))
    for verdict in judge_all(shape, [1, 2, mapping.devices], needs):
        assert verdict.capacity is not None or not verdict.valid or shape.unknown
    verdict = judge(shape, mapping, needs)
    assert has_errors(diagnostics_for(shape, verdict, needs, "here")) != verdict.valid


@pytest.mark.parametrize(
    "words",
    [
        ("--override-engine-args", "{"),
        ("--override-engine-args", "[]"),
        ("--override-engine-args", '{"a": 1}', "--trtllm.b", "2"),
    ],
)
def test_unreadable_arguments_are_one_error_in_a_spec_and_in_a_plan(words):
    shape = shape_of(configs.LLAMA_8B)
    planned, _ = compile_serving(Serving(engine="trtllm"), H100, shape).unwrap()
    in_spec = errors_of(compile_serving(Serving(engine="trtllm", engine_args=words), H100, shape))
    in_plan = broken_mappings(PlannedServing(**planned.fields_except("engine_args"), engine_args=words))
    assert [(found.code, found.path) for found in in_spec] == [("cannot-edit", "serving.engine_args")]
    assert in_plan == in_spec


def test_json_nested_to_the_recursion_limit_gets_a_verdict():
    shape, limit = shape_of(configs.LLAMA_8B), sys.getrecursionlimit()
    codes = set()
    for depth in range(limit - 200, limit):
        words = ("--override-engine-args", '{"max_seq_len": ' + "[" * depth + "]" * depth + "}")
        verdict = judge(shape, TP(devices=1), Needs(ENGINES["trtllm"], Arguments(words), memory_bytes=80 * GIB))
        codes.update(found.code for found in verdict.diagnostics)
    assert "unread-settings" in codes
    assert codes <= {"unread-settings", "cannot-edit"}


@pytest.mark.parametrize("kv_heads", [0, -1, 2**63])
def test_a_shape_refuses_sizes_that_the_rules_cannot_use(kv_heads):
    attention = shape_of(configs.LLAMA_8B).attention
    with pytest.raises(ValidationError):
        shapes.GroupedAttention(**attention.fields_except("kv_heads"), kv_heads=kv_heads)
