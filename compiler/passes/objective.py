"""The job's objective, which follows from the model's family and the adapters, and what it requires of the spec."""

from collections.abc import Iterator

from shardplan.compiler.results import Checked, unless
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.objectives import Diffusion, Objective, Scoring, Sft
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
    if spec.model.init == "random":
        yield codes.INVALID_VALUE.at("model.init", "sdlora needs the pipeline's weights", "use pretrained")
    for key in _text_only_keys(spec):
        yield codes.INVALID_VALUE.at(key, f"{key} does not apply to a folder of images", "remove it")


def _text_errors(spec: Spec, model: str) -> Iterator[Diagnostic]:
    for path, adapter in spec.adapters:
        if isinstance(adapter, SdLora):
            message = f"sdlora is for a diffusers pipeline, and {model} is not one"
            yield codes.ADAPTER_CONFLICT.at(f"{path}.scheme", message, "use scheme: lora")
        if isinstance(adapter, MlpHead) and spec.data and spec.data.overflow == "split":
            message = "mlp_head learns one label for a whole row, so a row cannot be split"
            yield codes.INVALID_VALUE.at("data.overflow", message, "use truncate or drop")
    if spec.data and spec.data.resolution:
        yield codes.INVALID_VALUE.at("data.resolution", f"{model} does not train on images", "remove it")


def resolve_objective(spec: Spec, graph: ModelGraph) -> Checked[Objective]:
    if isinstance(graph.family, DiffusionUNet):
        diffusion = Diffusion(resolution=spec.data.resolution if spec.data else None)
        return unless(_diffusion_errors(spec, graph.architecture), diffusion)
    head = next((adapter for _, adapter in spec.adapters if isinstance(adapter, MlpHead)), None)
    objective = Scoring(outputs=head.out_features) if head else Sft()
    return unless(_text_errors(spec, graph.architecture), objective)
