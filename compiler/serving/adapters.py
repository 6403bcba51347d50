"""Whether an engine serves an adapter, and what to change if it does not."""

import re
from collections.abc import Collection, Iterator, Sequence

from shardplan.compiler.adapters.merging import MERGEABLE_SCHEMES
from shardplan.compiler.serving.engine import Engine
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.names import leaf_of
from shardplan.schemas.plan.adapters import (
    ResolvedAdapter,
    ResolvedLora,
    ResolvedMlpHead,
    ResolvedSelective,
    ResolvedTokenRows,
    scoring_head_in,
    token_rows_in,
)
from shardplan.schemas.serving.adapter import AdapterFeature, ServedAdapter
from shardplan.schemas.serving.shape import ServingShape

_EMBEDDINGS = ("lm_head", "embed_tokens", "embed_out", "embed_in", "wte", "embeddings", "word_embeddings")
_TOWER = re.compile(r"(^|\.)(vis(ion|ual)|audio|multi_modal|embed_vision|embed_audio)\w*\.")
_ROUTER = re.compile(r"\.(gate|router)(\.\w+)?$")

# For each feature: what the adapter has, and how to train it without.
_FEATURES: dict[AdapterFeature, tuple[str, str]] = {
    "dora": ("DoRA's magnitudes", "without dora"),
    "bias": ("biases on its LoRA layers", "without position_strategy"),
    "base_weights": ("trained weights of the model itself", "without the selective entry or modules_to_save"),
    "token_rows": ("trained rows of the embedding", "with a model and a chat template whose tokens are all trained"),
    "scoring_head": ("a scoring head", ""),
    "embeddings": ("LoRA on the embedding or the head", "without them in targets"),
    "routers": ("LoRA on the routers", "without them in targets"),
    "fused_experts": ("LoRA on fused experts", "with targets: [attention]"),
    "separate_experts": ("LoRA on each expert apart", "with targets: [attention]"),
    "tower": ("LoRA outside the language model", "without the tower in targets"),
    "rslora": ("rsLoRA's scale", "without rslora, and with alpha times the square root of the rank"),
    "mixed_ranks": ("layers of different ranks", "with fused layers named in targets, which gives each one pair"),
    "mixed_scales": ("layers of different scales", "without rank_pattern and alpha_pattern"),
    "variant": ("a variant of LoRA that changes the base model or the forward pass", "as plain LoRA"),
}


def features_of_modules(modules: Collection[str]) -> Iterator[AdapterFeature]:
    """The features that follow from the names of the adapted layers."""
    for module in modules:
        if _TOWER.search(module):
            yield "tower"
        elif leaf_of(module) in _EMBEDDINGS:
            yield "embeddings"
        elif re.search(r"\.experts\.[0-9]+\.", module):
            yield "separate_experts"
        elif re.search(r"\.experts(\.|$)", module):
            yield "fused_experts"
        elif _ROUTER.search(module):
            yield "routers"


def _lora_features(lora: ResolvedLora) -> Iterator[AdapterFeature]:
    yield from features_of_modules((*lora.modules, *lora.experts))
    flags: dict[AdapterFeature, object] = {
        "dora": lora.dora,
        "bias": lora.positioned,
        "rslora": lora.rslora,
        "mixed_ranks": lora.split,
    }
    yield from (feature for feature, is_used in flags.items() if is_used)


def served_adapter(adapters: Sequence[ResolvedAdapter]) -> ServedAdapter:
    """The folder that a run with these adapters exports."""
    methods, features, rank = [], list[AdapterFeature](), 1
    for adapter in adapters:
        if isinstance(adapter, ResolvedLora) and adapter.scheme != "sdlora":
            methods.append("lora")
            features += _lora_features(adapter)
            rank = adapter.rank * max((len(layer.widths) for layer in adapter.split), default=1)
        elif isinstance(adapter, ResolvedSelective):
            features.append("base_weights")
        elif isinstance(adapter, ResolvedMlpHead):
            features.append("scoring_head")
        elif isinstance(adapter, ResolvedTokenRows):
            features.append("token_rows")
        else:
            methods.append(adapter.scheme)
    head = scoring_head_in(adapters)
    return ServedAdapter(
        method=" with ".join(methods or [adapters[0].scheme]),
        rank=min(rank, 2**63 - 1),
        features=tuple(dict.fromkeys(features)),
        labels=head.out_features if head else 1,
        can_merge="bias" not in features
        and all(each.scheme in {*MERGEABLE_SCHEMES, "token_rows"} for each in adapters),
    )


def certain_adapters(adapters: Sequence[ResolvedAdapter]) -> list[ResolvedAdapter]:
    """Without token rows that a run leaves out if its data labels none of their tokens."""
    rows = token_rows_in(adapters)
    return [each for each in adapters if not (each is rows and rows.only_if_labelled)]


def _problems(adapter: ServedAdapter, shape: ServingShape, engine: Engine) -> Iterator[tuple[str, str]]:
    """What the engine does not serve, and how to train without it."""
    limits = engine.adapter_limits(engine.version, shape)
    if adapter.method != "lora":
        yield f"an adapter of the kind {adapter.method}", "one LoRA adapter instead"
    elif not limits.takes_lora:
        yield f"any adapter on {shape.architecture}", ""
    else:
        if limits.most_rank and adapter.rank > limits.most_rank:
            yield f"an adapter that is exported with rank {adapter.rank}", f"to a rank of at most {limits.most_rank}"
        for feature in adapter.features:
            if feature not in limits.features:
                what, instead = _FEATURES[feature]
                yield f"an adapter with {what}", instead


def adapter_errors(
    adapter: ServedAdapter | None, shape: ServingShape, engines: Sequence[Engine], how_to_merge: str
) -> Iterator[Diagnostic]:
    if adapter is None:
        return
    refusing: dict[tuple[str, str], list[str]] = {}
    for engine in engines:
        for problem in _problems(adapter, shape, engine):
            refusing.setdefault(problem, []).append(engine.release_title)
    for (what, instead), titles in refusing.items():
        fixes = [how_to_merge] if adapter.can_merge else []
        fixes += [f"train {instead}"] if instead else []
        if len(titles) < len(engines):
            fixes.append("name another engine")
        hint = ", or ".join(fixes) or "load it with shardplan.load_adapted instead"
        yield codes.ADAPTER_NOT_SERVED.at("adapter", f"{' and '.join(titles)} cannot serve {what}", hint)
