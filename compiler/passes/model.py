"""The spec's `model` section: whether the model can be trained, and its entry in the plan."""

from collections.abc import Iterator, Sequence

from shardplan.compiler.paths import source_seen_from
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph, ModelLock, Quantization
from shardplan.schemas.graph.probe import FailedProbe, Probe
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan import PlannedModel
from shardplan.schemas.plan.adapters import ResolvedAdapter, qlora_in
from shardplan.schemas.spec import Model

DEQUANTIZABLE = ("fp8", "mxfp4")


def _is_dequantizable(quantization: Quantization) -> bool:
    return quantization.method in DEQUANTIZABLE or quantization.four_bit is not None


def model_errors(model: Model, graph: ModelGraph) -> Iterator[Diagnostic]:
    if graph.remote_code and not model.trust_remote_code:
        message = f"{graph.architecture} is defined by Python files in the model's repository"
        yield codes.REMOTE_CODE.at("model.source", message, "read them, then set model.trust_remote_code: true")
    if isinstance(graph.probe, Probe) and not graph.probe.causal:
        message = f"{graph.architecture} lets each token see the tokens after it, so its next-token loss means nothing"
        yield codes.MODEL_NOT_CAUSAL.at("model.source", message, "use a decoder (for BERT-like models, is_decoder)")
    if graph.quantization and model.init == "pretrained" and not _is_dequantizable(graph.quantization):
        message = f"the weights are quantised with {graph.quantization.method}, which cannot be trained"
        hint = "use the model's bf16 or FP8 checkpoint"
        if graph.quantization.method == "bitsandbytes":
            hint += ", or one in 4 bits. If this is one, run `shardplan inspect` again"
        yield codes.QUANTIZED_CHECKPOINT.at("model.source", message, hint)


def plan_model(model: Model, lock: ModelLock, graph: ModelGraph, spec_folder: str) -> PlannedModel:
    """`graph` is the lock's, with the vocabulary extended."""
    return PlannedModel(
        family=graph.family,
        source=source_seen_from(spec_folder, lock.source),
        architecture=graph.architecture,
        init=model.init,
        remote_code=graph.remote_code,
        quantization=graph.quantization,
        config=graph.config,
        config_file=lock.config_file,
        stored_names=graph.stored_names,
    )


def model_advice(model: Model, lock: ModelLock, adapters: Sequence[ResolvedAdapter] = ()) -> Iterator[Diagnostic]:
    graph = lock.graph
    if model.init == "pretrained" and not lock.source.has_weights:
        message = f"{model.source} has a config but no complete safetensors weights, so this plan cannot run"
        yield codes.NO_WEIGHTS.at("model.source", message, "name a source with weights, or set model.init: random")
    is_kept = (qlora := qlora_in(adapters)) is not None and qlora.prequantized
    if model.init == "pretrained" and graph.quantization and _is_dequantizable(graph.quantization) and not is_kept:
        message = f"the {graph.quantization.method} weights are dequantised as they load"
        yield codes.DEQUANTIZED.at("model.source", message, "memory is counted, and results are saved, at full width")
    has_own_head = any(parent_of(each.name) == graph.head and not each.aliases for each in graph.parameters)
    if model.init == "pretrained" and graph.saved_from and has_own_head:
        message = (
            f"the weights were saved from {graph.saved_from}, so they may lack the {graph.head} of {graph.architecture}"
        )
        yield codes.NO_WEIGHTS.at("model.source", message, "use the language model's checkpoint")
    if graph.drops_layers:
        message = "the config's LayerDrop is left off, since every rank must run the same blocks"
        yield codes.LAYERDROP_OFF.at("model.source", message, "set it to 0 in config.json to silence this")
    if graph.towers:
        message = f"training is on text, so these stay frozen: {', '.join(graph.towers)}"
        yield codes.TOWER_FROZEN.at("model.source", message, "they are loaded and exported unchanged")
    if isinstance(graph.probe, FailedProbe):
        message = f"a shrunken {graph.architecture} did not run, so it is not known to train: {graph.probe.reason}"
        yield codes.MODEL_NOT_PROBED.at("model.source", message, "examples run one at a time; try a short run first")
