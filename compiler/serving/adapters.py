"""Whether an engine serves an adapter, and what to change if it does not."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from shardplan.compiler.adapters.merging import MERGEABLE_SCHEMES
from shardplan.compiler.serving.arguments import listing
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.wording import all_of
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Code, Diagnostic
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
from shardplan.schemas.serving import TP
from shardplan.schemas.serving.adapter import AdapterFeature, ServedAdapter
from shardplan.schemas.serving.shape import ServingShape

_EMBEDDINGS = ("lm_head", "embed_tokens", "embed_out", "embed_in", "wte", "embeddings", "word_embeddings")
_TOWER = re.compile(r"(^|\.)(vis(ion|ual)|audio|multi_modal|embed_vision|embed_audio)\w*\.")
_FUSED_EXPERTS = re.compile(r".*\.experts(?=(\.[a-z_]+)?$)")
_ROUTER = re.compile(r"\.(gate|router)(\.\w+)?$")
_TARGETS = listing("--lora-target-modules")

# For each feature: what the adapter has, and how to train it without.
_FEATURES: dict[AdapterFeature, tuple[str, str]] = {
    "dora": ("DoRA's magnitudes", "without dora"),
    "bias": ("biases on its LoRA layers", "without position_strategy"),
    "base_weights": ("trained weights of the model itself", "without the selective entry or modules_to_save"),
    "token_rows": ("trained rows of the embedding", "with a model and a chat template whose tokens are all trained"),
    "scoring_head": ("a scoring head", ""),
    "embeddings": ("LoRA on the embedding or the head", "without them in targets"),
    "routers": ("LoRA on the routers", "without them in targets"),
    "fused_qkv": ("LoRA on a fused qkv_proj", "with exclude: [qkv_proj]"),
    "fused_mlp": ("LoRA on a fused gate_up_proj", "with exclude: [gate_up_proj]"),
    "fused_experts": ("LoRA on fused experts", "with targets: [attention]"),
    "partial_experts": ("LoRA on only one matrix of fused experts", "with both in targets, or neither"),
    "separate_experts": ("LoRA on each expert apart", "with targets: [attention]"),
    "tower": ("LoRA outside the language model", "without the tower in targets"),
    "rslora": ("rsLoRA's scale", "without rslora, and with alpha times the square root of the rank"),
    "mixed_ranks": ("layers of different ranks", "with fused layers named in targets, which gives each one pair"),
    "mixed_scales": ("layers of different scales", "without rank_pattern and alpha_pattern"),
    "variant": ("a variant of LoRA that changes the base model or the forward pass", "as plain LoRA"),
}


def features_of_modules(modules: Collection[str]) -> Iterator[AdapterFeature]:
    """The features that follow from the names of the adapted layers."""
    matrices = Counter(found[0] for module in modules if (found := _FUSED_EXPERTS.match(module)))
    if 1 in matrices.values():
        yield "partial_experts"
    for module in modules:
        if _TOWER.search(module):
            yield "tower"
        elif leaf_of(module) in _EMBEDDINGS:
            yield "embeddings"
        elif re.search(r"\.experts\.[0-9]+\.", module):
            yield "separate_experts"
        elif _FUSED_EXPERTS.match(module):
            yield "fused_experts"
        elif leaf_of(module) == "qkv_proj":
            yield "fused_qkv"
        elif leaf_of(module) == "gate_up_proj":
            yield "fused_mlp"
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


def _problems(adapter: ServedAdapter, shape: ServingShape, engine: Engine) -> Iterator[tuple[Code, str, str]]:
    """What the engine does with the adapter, and how to train without the cause."""
    limits, refused = engine.adapter_limits(engine.version, shape), codes.ADAPTER_NOT_SERVED
    if adapter.method != "lora":
        yield refused, f"cannot serve an adapter of the kind {adapter.method}", "one LoRA adapter instead"
        return
    if not limits.takes_lora:
        yield refused, f"cannot serve any adapter on {shape.architecture}", ""
        return
    if limits.most_rank and adapter.rank > limits.most_rank:
        instead = f"so that the export has a rank of at most {limits.most_rank}"
        yield refused, f"cannot serve an adapter that is exported with rank {adapter.rank}", instead
    for feature in adapter.features:
        what, instead = _FEATURES[feature]
        if feature in limits.skipped:
            yield codes.ADAPTER_PARTLY_APPLIED, f"will load the adapter, and leave out its {what}", instead
        elif feature not in limits.features:
            yield refused, f"cannot serve an adapter with {what}", instead


def limited_layers(needs: Needs) -> Iterator[Diagnostic]:
    if needs.adapter and needs.arguments.has(_TARGETS):
        message = f"with {_TARGETS.spellings[0]}, the engine leaves out or refuses the adapter's other layers"
        yield codes.ADAPTER_FLAGS.at("serving.engine_args", message, "remove it, or make sure that it lists them all")


def raised_limits(needs: Needs, shape: ServingShape) -> Iterator[Diagnostic]:
    """The values among the given arguments that the adapter needs otherwise."""
    if needs.engine is None or needs.adapter is None:
        return
    given, needed = needs.arguments.slots, needs.start(needs.engine, shape, TP(devices=1)).arguments.slots
    for flag, word, wanted in zip((None, *given), given, needed, strict=False):
        if word != wanted and wanted is not None:
            change = wanted if wanted.startswith("-") else f"{flag} {wanted}"
            message = f"the adapter needs {change}, and the arguments have {word}"
            yield codes.ADAPTER_FLAGS.at("serving.engine_args", message, "change it, as `deploy` does")


def check_adapter(
    adapter: ServedAdapter | None, shape: ServingShape, engines: Sequence[Engine], how_to_merge: str
) -> Iterator[Diagnostic]:
    if adapter is None:
        return
    affected: dict[tuple[Code, str, str], list[str]] = {}
    for engine in engines:
        for problem in _problems(adapter, shape, engine):
            affected.setdefault(problem, []).append(engine.release_title)
    for (code, effect, instead), titles in affected.items():
        fixes = [how_to_merge] if adapter.can_merge else []
        fixes += [f"train {instead}"] if instead else []
        if len(titles) < len(engines):
            fixes.append("name an engine that serves it")
        hint = ", or ".join(fixes) or "load it with shardplan.load_adapted instead"
        yield code.at("adapter", f"{all_of(titles)} {effect}", hint)
