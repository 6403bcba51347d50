"""Draws a spec's `adapter` section: any that the schema takes, or one that suits a model."""

from typing import get_args

from hypothesis import strategies as st

from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.names import parent_of
from shardplan.schemas.spec.adapters import Init, PositionStrategy, Side
from tests.compiler.model_strategies import some_of

# The lists of layers and targets in this table suit every drawn model.
_ANY = {"init_from": ["earlier/adapter"]}
_LAYERS = {"layers": [[0]]}
_MERGE = {"merge": [True]}
_TYING = {"weight_tying": [True], "position_strategy": list(get_args(PositionStrategy))}
_MATRICES = {
    "rank": st.integers(1, 5),
    "dropout": [0.1],
    "init_a": list(get_args(Init)),
    "init_b": list(get_args(Init)),
}
_LOW_RANK = {
    **_ANY,
    **_LAYERS,
    **_MATRICES,
    "dropout_position": list(get_args(Side)),
    "targets": [["attention"], ["mlp_fc1"], ["attention_qkv", "mlp"], ["all-linear"], [r"re:.*(q_proj|c_attn|to_q)"]],
    "exclude": [["mlp_fc2"], ["attention_dense"]],
}
_LORA = {**_LOW_RANK, **_TYING, **_MERGE, "alpha": [0.5, 32], "variant": ["nemo"], "rslora": [True], "dora": [True]}
OPTIONS = {
    "lora": _LORA,
    "qlora": {**_LORA, "quantize": ["targets"], "quantize_experts": [False], "bits": [8]},
    "sdlora": {**_LOW_RANK, "network_alpha": [0, 8]},
    "ia3": {**_ANY, **_LAYERS, **_MERGE},
    "ptuning": {**_ANY, "virtual_tokens": [1, 7], "embedding_dim": [3, 8], "bottleneck_dim": [4, 5], "init_std": [0.1]},
    "adapter": {
        **_ANY,
        **_LAYERS,
        **_TYING,
        **_MATRICES,
        "norm_position": [None, "post"],
        "norm_type": ["mixedfusedlayernorm"],
    },
    "mlp_head": {**_ANY, **_MERGE, "out_features": [2, 5]},
    "selective": {
        **_ANY,
        **_LAYERS,
        **_MERGE,
        "targets": [["attention"], ["mlp", "embedding"], ["head", "norms"], ["weight"]],
    },
    "none": {},
}
_DRAWN_OPTIONS = {scheme: some_of(**options) for scheme, options in OPTIONS.items()}
_REQUIRED = {"selective": {"targets": ["norms"]}, "ptuning": {"embedding_dim": 6, "bottleneck_dim": 6}}
_COMBINABLE = [scheme for scheme in OPTIONS if scheme not in ("sdlora", "none")]
_MISTAKEN_TARGETS = st.lists(st.sampled_from(["all", "lm_head", "qproj", "attn", "mixer", "re:(", "*"]), min_size=1)


def _entry(draw, scheme):
    return {"scheme": scheme} | _REQUIRED.get(scheme, {}) | draw(_DRAWN_OPTIONS[scheme])


def _drop(adapter, *keys):
    for key in keys:
        adapter.pop(key, None)


def _drop_lora_conflicts(lora, graph):
    targets = lora.get("targets", ["all"])
    if targets == ["mlp_fc1"]:  # only attention is tied
        _drop(lora, "weight_tying", "position_strategy")
    if "position_strategy" in lora:
        _drop(lora, "dora", "merge")
    adapts_experts = graph.standard_experts and {"all", "all-linear", "mlp", "mlp_fc1"}.intersection(targets)
    if adapts_experts or lora.get("dropout_position") == "post":
        _drop(lora, "dora")
    linears = {module.name for module in graph.modules if module.kind == "linear" and module.name != graph.head}
    tied = (name for each in graph.parameters if each.aliases for name in (each.name, *each.aliases))
    if any(parent_of(name) in linears for name in tied):
        _drop(lora, "merge")


def _drop_conflicts(adapters, graph):
    schemes = {adapter["scheme"] for adapter in adapters}
    for adapter in adapters:
        if "position_strategy" in adapter:
            adapter["weight_tying"] = True
        if any("merge" not in OPTIONS[scheme] for scheme in schemes):
            _drop(adapter, "merge")
        if adapter["scheme"] in ("lora", "qlora"):
            _drop_lora_conflicts(adapter, graph)
        if adapter["scheme"] == "selective" and "qlora" in schemes:  # a quantised weight cannot be trained
            adapter["targets"] = ["norms"]


@st.composite
def adapters_for(draw, graph):
    """A list of adapters that the graph takes together. An empty one means full fine-tuning."""
    if isinstance(graph.family, DiffusionUNet):
        return [_entry(draw, "sdlora")]
    count = draw(st.sampled_from([1, 0, 1, 1, 2, 3]))
    if count == 0:
        return draw(st.sampled_from([[], [{"scheme": "none"}]]))
    choices = st.lists(
        st.sampled_from(_COMBINABLE), min_size=count, max_size=count, unique_by=lambda each: each.removeprefix("q")
    )
    adapters = [_entry(draw, scheme) for scheme in draw(choices)]
    _drop_conflicts(adapters, graph)
    for adapter in adapters:
        if adapter["scheme"] in ("lora", "qlora") and "mlp_head" not in (each["scheme"] for each in adapters):
            on_head = "merge" not in adapter and draw(st.sampled_from([False, False, False, True]))
            adapter["targets"] = [*adapter.get("targets", ["all"]), *[graph.head] * on_head]
    return adapters


@st.composite
def any_adapters(draw):
    adapters = [_entry(draw, scheme) for scheme in draw(st.lists(st.sampled_from(list(OPTIONS)), max_size=3))]
    mistakes = some_of(targets=_MISTAKEN_TARGETS, exclude=_MISTAKEN_TARGETS, layers=[[1], [0, 9], [-1], [-9]])
    for adapter in adapters:
        adapter |= {key: value for key, value in draw(mistakes).items() if key in OPTIONS[adapter["scheme"]]}
    return adapters


def allow_tensor_parallelism(adapters):
    return not any("dora" in adapter for adapter in adapters)
