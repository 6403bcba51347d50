"""The plan's count of trained parameters: against the live model, and against published figures."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from shardplan import compile_plan
from shardplan.compiler.verifier import broken_invariants
from shardplan.models.inspection.structure import record_structure
from shardplan.runtime.adapters import attach_adapters
from shardplan.runtime.conformance import require_structure
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.graph.sources import FolderSource
from tests.adapters.models import IA3, STRATEGIES
from tests.compiler.graphs import job


def built(model_type, **sizes):
    """On the meta device, with its lock."""
    config = AutoConfig.for_model(model_type, **{"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None} | sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    graph = record_structure(model, "{}", lambda _: False).model_copy(update={"probe": Probe(fused_qkv="stacked")})
    return model, ModelLock(source=FolderSource(path="model", has_weights=True), graph=graph)


def sizes(hidden, layers, heads, kv_heads, width):
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    return dict(zip(names, (hidden, layers, heads, kv_heads, width), strict=True))


@st.composite
def models(draw):
    kv_heads, groups, head_dim = draw(st.integers(1, 3)), draw(st.integers(1, 3)), 2 * draw(st.integers(1, 4))
    heads, family = kv_heads * groups, draw(st.sampled_from(["llama", "qwen3", "phi3", "gpt2", "mixtral", "gpt_oss"]))
    common = {"vocab_size": 11, "tie_word_embeddings": draw(st.booleans())}
    common |= sizes(heads * head_dim, draw(st.integers(2, 3)), heads, kv_heads, draw(st.integers(3, 70)))
    own = {"head_dim": 2 * draw(st.integers(1, 5))} if family in ("qwen3", "gpt_oss") else {}
    return built(family, **common, **own, num_local_experts=draw(st.integers(2, 5)))


def entries(scheme, required=(), **optional):
    return st.fixed_dictionaries({"scheme": scheme, **dict(required)}, optional=optional)


COUNTS, LAYERS = st.integers(1, 9), st.lists(st.integers(0, 1), min_size=1, max_size=2)
TYING = st.just({}) | st.sampled_from([{"weight_tying": True, "position_strategy": each} for each in STRATEGIES])
LORAS = entries(
    st.sampled_from(["lora", "qlora"]),
    {
        "rank": COUNTS,
        "targets": st.sampled_from([["all"], ["attention"], ["attention_qkv", "mlp_fc1"], ["all-linear"]]),
    },
    variant=st.just("nemo"),
    layers=LAYERS,
)
BOTTLENECKS = entries(
    st.just("adapter"), {"rank": COUNTS}, norm_position=st.sampled_from([None, "post"]), layers=LAYERS
)
ADAPTERS = st.one_of(
    st.builds(dict.__or__, LORAS, TYING),
    st.builds(dict.__or__, BOTTLENECKS, TYING),
    st.just({"scheme": "lora", "dora": True, "targets": ["attention"]}),
    entries(st.just("ia3"), layers=LAYERS),
    entries(st.just("ptuning"), virtual_tokens=COUNTS, embedding_dim=COUNTS, bottleneck_dim=COUNTS),
    entries(st.just("mlp_head"), out_features=COUNTS),
    entries(st.just("selective"), {"targets": st.sampled_from([["norms"], ["embedding", "head"]])}, layers=LAYERS),
)


@settings(max_examples=120)
@given(models(), st.lists(ADAPTERS, min_size=1, max_size=2, unique_by=lambda each: each["scheme"].removeprefix("q")))
def test_the_plan_counts_what_the_live_model_has(model_and_lock, adapters):
    model, lock = model_and_lock
    plan = compile_plan(job({"shard": 2}, adapter=adapters), lock).unwrap()
    before = {each for _, each in model.named_parameters()}
    attach_adapters(model, plan.adapters)
    require_structure(model, plan.layout)
    added = sum(each.numel() for each in model.parameters() if each not in before and each.is_floating_point())
    selected = (name for adapter in plan.adapters if adapter.scheme == "selective" for name in adapter.weights)
    assert plan.summary.trainable_parameters == added + sum(model.get_parameter(name).numel() for name in selected)
    assert broken_invariants(plan) == ()


QWEN_3B = ("qwen2", sizes(2048, 36, 16, 2, 11008))
LLAMA_2_7B = ("llama", sizes(4096, 32, 32, 32, 11008))
LLAMA_3_8B = ("llama", sizes(4096, 32, 32, 8, 14336))
# What counts of these is their width, their depth and that q and v are square.
GPT_3 = ("llama", sizes(12288, 96, 96, 96, 8))
ROBERTA_BASE, ROBERTA_LARGE = ("llama", sizes(768, 12, 12, 12, 8)), ("llama", sizes(1024, 24, 16, 16, 8))
T5_BASE_ATTENTIONS = ("llama", sizes(768, 36, 12, 12, 8))
Q_AND_V, QKV = {"targets": ["q_proj", "v_proj"]}, {"targets": ["attention_qkv"]}
NEMO, TIED = {"variant": "nemo"}, {"weight_tying": True}


@pytest.mark.parametrize(
    ("model", "counts"),
    [
        (QWEN_3B, [(3_686_400, Q_AND_V | {"rank": 16})]),
        (T5_BASE_ATTENTIONS, [(884_736, Q_AND_V | {"rank": 8})]),
        (ROBERTA_BASE, [(294_912, Q_AND_V | {"rank": 8})]),
        (ROBERTA_LARGE, [(786_432, Q_AND_V | {"rank": 8})]),
        (GPT_3, [(count, Q_AND_V | {"rank": r}) for r, count in ((1, 4_718_592), (4, 18_874_368), (8, 37_748_736))]),
        (
            LLAMA_2_7B,
            [
                (4_194_304, QKV | NEMO | {"rank": 8}),
                (131_072, QKV | NEMO | TIED | {"rank": 8}),
                (159_907_840, {"scheme": "qlora", "rank": 64}),
            ],
        ),
        (
            LLAMA_3_8B,
            [
                (10_485_760, QKV | NEMO | {"rank": 32}),
                (18_874_368, QKV | {"rank": 32}),
                (71_303_168, NEMO | {"rank": 32}),
                (83_886_080, {"rank": 32}),
                (327_680, QKV | NEMO | TIED | {"rank": 32}),
                (524_288, IA3),
                (17_301_504, {"scheme": "adapter"}),
                (540_672, {"scheme": "adapter"} | TIED),
                (5_258_240, {"scheme": "ptuning"}),
            ],
        ),
    ],
)
def test_published_counts(model, counts):
    _, lock = built(model[0], **model[1])
    plans = (compile_plan(job(adapter=adapter), lock).unwrap() for _, adapter in counts)
    assert [plan.summary.trainable_parameters for plan in plans] == [count for count, _ in counts]
