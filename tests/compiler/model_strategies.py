"""Draws models: hand-built decoders of awkward sizes, and tiny real models, which have activation traces."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from hypothesis import strategies as st

from shardplan import inspect_model
from shardplan.schemas.graph import ModelGraph, ModelLock
from shardplan.schemas.graph.families import OwnModule
from shardplan.schemas.graph.probe import Batching, FailedProbe, LogitTransform, Probe, RowOrder
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.spec import Model
from tests.compiler.graphs import HEAD_TIE, SEPARABLE, decoder
from tests.jobs import CONFIGS, write_config

_UNET = {
    "_class_name": "UNet2DConditionModel",
    "_diffusers_version": "0.36.0",
    "sample_size": 8,
    "block_out_channels": [8],
    "down_block_types": ["CrossAttnDownBlock2D"],
    "up_block_types": ["UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "attention_head_dim": 2,
    "cross_attention_dim": 12,
}
# Dense, tied, with fused query, key and value, and with experts: twice, since it has the most layouts.
_LANGUAGE_MODELS = ("llama", "tied_llama", "gpt2", "qwen3_moe", "qwen3_moe")


@dataclass(frozen=True)
class DrawnModel:
    recipe: str
    """How the lock was made. A failing example shows this, since a graph takes pages."""
    lock: ModelLock = field(compare=False, repr=False)

    def changed(self, **fields):
        graph = ModelGraph(**self.lock.graph.fields_except(*fields), **fields)
        return DrawnModel(f"{self.recipe}.changed(**{fields})", ModelLock(source=self.lock.source, graph=graph))

    def with_probe(self, **findings):
        probe = Probe(**self.lock.graph.probe.fields_except(*findings), **findings)
        return DrawnModel(f"{self.recipe}.with_probe(**{findings})", self.changed(probe=probe).lock)


@cache
def inspected(name):
    with TemporaryDirectory() as folder:
        if name == "unet":
            write_config(Path(folder, "unet"), _UNET)
            Path(folder, "model_index.json").write_text("{}")
        else:
            write_config(Path(folder), CONFIGS[name])
        graph = inspect_model(Model(source=folder)).graph
    source = FolderSource(path="model", has_weights=True)
    return DrawnModel(f"inspected({name!r})", ModelLock(source=source, graph=graph))


def some_of(**options):
    """A dict with any of these keys. A list stands for one of its values."""
    strategies = {key: st.sampled_from(each) if isinstance(each, list) else each for key, each in options.items()}
    return st.fixed_dictionaries({}, optional=strategies)


_ANY_FINDINGS = some_of(
    batching=list(get_args(Batching)),
    eager_attention=[True],
    attention_terms=[("sinks",), ("sinks", "soft_cap")],
    flash_attention=[False],
    narrow_values=[True],
    replaceable_attention=[True],
    logits=[None, LogitTransform(scale=0.5, cap=30.0)],
    skips_weights=[True],
    reserved_positions=[0, 2],
)
# Flex attention takes several findings at once, which are seldom drawn together.
_FOR_FLEX = st.just({"eager_attention": True, "attention_terms": ("soft_cap",)})
_FINDINGS = st.one_of(_ANY_FINDINGS, _FOR_FLEX)
_SIZES = st.fixed_dictionaries(
    {
        "layers": st.integers(1, 3),
        "hidden": st.sampled_from([5, 8, 12]),
        "kv_heads": st.sampled_from([2, 1, 3, 4, 12]),
        "head_dim": st.sampled_from([1, 2, 8]),
        "width": st.sampled_from([12, 12, 7, 8]),
        "vocab": st.sampled_from([11, 12]),
        "experts": st.sampled_from([0, 2, 6, 12]),
        "declares": st.sampled_from([True, True, True, False]),
        "scalar": st.booleans(),
    }
)


@st.composite
def _decoders(draw):
    """Any two weights of one shape may be tied."""
    sizes = draw(_SIZES)
    sizes["heads"] = sizes["kv_heads"] * draw(st.integers(1, 2))
    plain = [each for each in decoder(**sizes).graph.parameters if ".experts." not in each.name]
    pairs = [(one.name, other.name) for one in plain for other in plain if one.shape == other.shape and one != other]
    sizes["ties"] = draw(st.lists(st.sampled_from(pairs), max_size=3)) + [HEAD_TIE] * draw(st.booleans())
    model = DrawnModel(f"decoder(**{sizes})", decoder(**sizes))
    match draw(st.sampled_from(["probed", "probed", "uncalled", "failed", "own module"])):
        case "probed":
            return model.with_probe(**SEPARABLE, **draw(_FINDINGS))
        case "uncalled":
            return model.with_probe(**SEPARABLE, uncalled=("model.layers.*.attn.q_norm",))
        case "failed":
            return model.changed(probe=FailedProbe(reason="it raised"))
        case "own module":
            return model.changed(probe=None, family=OwnModule(vocab_size=sizes["vocab"]))


@st.composite
def _traced_models(draw):
    model = inspected(draw(st.sampled_from(_LANGUAGE_MODELS)))
    findings = draw(st.just({}) | _FINDINGS)
    if model.lock.graph.probe.fused_qkv:
        findings = findings | {"fused_qkv": draw(st.sampled_from(get_args(RowOrder)))}
    return model.with_probe(**findings) if findings else model


@st.composite
def language_models(draw):
    return draw(_decoders() | _traced_models())


@st.composite
def models(draw):
    is_unet = draw(st.sampled_from([False] * 7 + [True]))
    return inspected("unet") if is_unet else draw(language_models())
