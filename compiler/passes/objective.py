"""The job's objective, which follows from the spec and the model's family, and what it requires of the spec."""

from collections.abc import Iterator

from shardplan.compiler.results import Checked, unless
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.objectives import Diffusion, Objective, OnPreferences, Reward, Scoring, Sft
from shardplan.schemas.plan.forward import Forward
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.adapters import MlpHead, SdLora
from shardplan.schemas.spec.data import Columns


def _text_only_keys(spec: Spec) -> Iterator[str]:
    """The keys that the spec sets and that apply only to rows of text."""
    given: dict[str, object] = {"train.batch_tokens": spec.train.batch_tokens}
    if data := spec.data:
        given |= {
            "data.subset": data.subset,
            "data.split": data.split,
            "data.columns": data.columns != Columns(),
            "data.ignore_columns": data.ignore_columns,
            "data.system_prompt": data.system_prompt,
            "data.drop_system": data.drop_system,
            "data.train_on": data.train_on != "answers",
            "data.min_length": data.min_length,
            "data.deduplicate": data.deduplicate,
            "data.max_length": data.max_length,
            "data.overflow": data.overflow,
            "data.eval.split": data.eval and data.eval.split,
            "data.eval.columns": data.eval and data.eval.columns,
        }
        for index, source in enumerate(data.sources or ()):
            given[f"data.sources.{index}.subset"] = source.subset
            given[f"data.sources.{index}.split"] = source.split
            given[f"data.sources.{index}.columns"] = source.columns
    yield from (key for key, value in given.items() if value)


def _diffusion_errors(spec: Spec, model: str) -> Iterator[Diagnostic]:
    if not spec.adapters or not all(isinstance(adapter, SdLora) for _, adapter in spec.adapters):
        yield codes.ADAPTER_CONFLICT.at("adapter", f"{model} is trained with sdlora alone", "use scheme: sdlora")
    if not isinstance(spec.objective, Sft):
        yield codes.INVALID_VALUE.at("objective", f"{spec.objective.name} is for language models", "remove it")
    if spec.model.init == "random":
        yield codes.INVALID_VALUE.at("model.init", "sdlora needs the pipeline's weights", "use pretrained")
    for key in _text_only_keys(spec):
        yield codes.INVALID_VALUE.at(key, f"{key} does not apply to a folder of images", "remove it")


def _text_errors(spec: Spec, model: str) -> Iterator[Diagnostic]:
    for path, adapter in spec.adapters:
        if isinstance(adapter, SdLora):
            message = f"sdlora is for a diffusers pipeline, and {model} is not one"
            yield codes.ADAPTER_CONFLICT.at(f"{path}.scheme", message, "use scheme: lora")
        is_classifier = isinstance(adapter, MlpHead) and isinstance(spec.objective, Sft)
        if is_classifier and spec.data and spec.data.overflow == "split":
            message = "mlp_head learns one label for a whole row, so a row cannot be split"
            yield codes.INVALID_VALUE.at("data.overflow", message, "use truncate or drop")
        if is_classifier and spec.data and spec.data.train_on != "answers":
            yield codes.INVALID_VALUE.at("data.train_on", "mlp_head learns a row's label, and no tokens", "remove it")
    if spec.data and spec.data.resolution:
        yield codes.INVALID_VALUE.at("data.resolution", f"{model} does not train on images", "remove it")


def _preference_errors(spec: Spec, objective: OnPreferences, graph: ModelGraph) -> Iterator[Diagnostic]:
    is_classifier = (graph.saved_from or "").endswith("ForSequenceClassification")
    if isinstance(objective, Reward) and is_classifier and spec.model.init == "pretrained":
        message = f"the weights are those of a {graph.saved_from}, whose scoring head would be replaced by a new one"
        hint = (
            "start from the language model; to train a reward model further, lengthen its run or use adapter.init_from"
        )
        yield codes.INVALID_VALUE.at("model.source", message, hint)
    if spec.data and spec.data.overflow == "split":
        message = f"{objective.name} judges whole answers, so a row cannot be split"
        yield codes.INVALID_VALUE.at("data.overflow", message, "use truncate or drop")
    if spec.data and spec.data.train_on != "answers":
        yield codes.INVALID_VALUE.at("data.train_on", f"{objective.name} judges what follows the prompt", "remove it")
    for path, adapter in spec.adapters:
        if not isinstance(adapter, MlpHead):
            continue
        if not isinstance(objective, Reward):
            message = f"{objective.name} needs the probabilities of tokens, and mlp_head gives scores in their place"
            yield codes.ADAPTER_CONFLICT.at(f"{path}.scheme", message, "remove it, or use objective: reward")
        elif adapter.out_features != 1:
            yield codes.ADAPTER_CONFLICT.at(f"{path}.out_features", "a reward is one number", "remove it")


def unbatched_pairs(objective: Objective, forward: Forward, graph: ModelGraph) -> Iterator[Diagnostic]:
    if not isinstance(objective, OnPreferences) or forward.batching != "single":
        return
    message = f"{objective.name} runs a row's sequences in one batch, which would change {graph.architecture}'s results"
    if graph.rescales_past is None:
        yield codes.INVALID_VALUE.at("objective", message, "use another model, or the default objective")
    else:
        hint = f"use at most {graph.rescales_past}, past which the model rescales positions by the longest sequence"
        yield codes.INVALID_VALUE.at("data.max_length", message, hint)


def resolve_objective(spec: Spec, graph: ModelGraph) -> Checked[Objective]:
    if isinstance(graph.family, DiffusionUNet):
        diffusion = Diffusion(resolution=spec.data.resolution if spec.data else None)
        return unless(_diffusion_errors(spec, graph.architecture), diffusion)
    if not isinstance(asked := spec.objective, Sft):
        return unless((*_text_errors(spec, graph.architecture), *_preference_errors(spec, asked, graph)), asked)
    head = next((adapter for _, adapter in spec.adapters if isinstance(adapter, MlpHead)), None)
    objective = Scoring(outputs=head.out_features) if head else Sft()
    return unless(_text_errors(spec, graph.architecture), objective)
