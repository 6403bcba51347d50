"""The rules against plain arithmetic on the config's own numbers."""

from hypothesis import given, settings
from hypothesis import strategies as st

from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import judge
from shardplan.schemas.serving import parse_mapping
from shardplan.serving.shapes import shape_of
from tests.serving.configs import FP8, dense

widths = st.builds(
    lambda factor, unit: factor * unit, st.sampled_from([1, 2, 3, 6, 8, 24]), st.sampled_from([1, 32, 128])
)
labels = st.builds("{}={}".format, st.sampled_from(["TP", "TEP", "DEP"]), st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12]))


@st.composite
def configs(draw):
    kv_heads = draw(st.sampled_from([1, 2, 3, 4, 12]))
    heads = kv_heads * draw(st.sampled_from([1, 2, 4, 6]))
    return dense(4, 1024, heads, kv_heads, draw(widths), draw(st.sampled_from([3072, 3070, 4096]))) | {
        "head_dim": draw(st.sampled_from([64, 128])),
        "num_experts": draw(st.sampled_from([4, 6, 24, 64])),
        "moe_intermediate_size": draw(widths),
        "shared_expert_intermediate_size": draw(widths),
        "mlp_only_layers": [0],
        **draw(st.sampled_from([{}, FP8])),
    }


def broken_rules(config, label, engine):
    strategy, gpus = label.split("=")[0], int(label.split("=")[1])
    attention = 1 if strategy == "DEP" else gpus
    mlp = gpus if engine == "sglang" else attention
    expert_width, expert_set = (gpus, 1) if strategy == "TP" else (1, gpus)
    heads, kv_heads, experts = config["num_attention_heads"], config["num_key_value_heads"], config["num_experts"]
    shardings = [  # size, shards, block
        (config["intermediate_size"], mlp, 128),
        (config["shared_expert_intermediate_size"], mlp, 128),
        (config["moe_intermediate_size"], expert_width, 128 if engine == "trtllm" else 32),
        *(
            (count * config["head_dim"], attention, 128)
            for count in (heads, max(kv_heads, attention))
            if count % attention == 0
        ),
    ]
    broken = {
        "query-heads": heads % attention,
        "kv-heads": kv_heads % attention and attention % kv_heads,
        "dense-width": config["intermediate_size"] % mlp,
        "shared-expert-width": config["shared_expert_intermediate_size"] % mlp,
        "expert-width": config["moe_intermediate_size"] % expert_width,
        "expert-count": (engine != "vllm" and experts % expert_set) or (engine != "trtllm" and gpus > experts),
        "vocabulary": engine == "vllm" and -(-config["vocab_size"] // 64) * 64 % attention,
        "quantization-block": "quantization_config" in config
        and any(shards > 1 and size % shards == 0 and size // shards % block for size, shards, block in shardings),
    }
    return {code for code, is_broken in broken.items() if is_broken}


def errors(config, label, engine):
    found = judge(shape_of(config), parse_mapping(label), Needs(ENGINES.get(engine)))
    return {each.code for each in found.diagnostics if each.severity == "error"}


@settings(derandomize=True, deadline=None, max_examples=300)
@given(configs(), labels)
def test_a_mapping_is_rejected_for_exactly_the_rules_that_it_breaks(config, label):
    expected = {engine: broken_rules(config, label, engine) for engine in ENGINES}
    assert {engine: errors(config, label, engine) for engine in ENGINES} == expected
    assert errors(config, label, None) == set().union(*expected.values())
