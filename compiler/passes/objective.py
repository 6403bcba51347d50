"""What a diffusion model's UNet asks of a job."""

from collections.abc import Iterator

from shardplan.compiler.passes.kernels import ChosenForward
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.forward import DenoisingLoss, Forward
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.adapters import SdLora
from shardplan.schemas.spec.data import Columns, Data


def _options_of_rows(data: Data) -> Iterator[str]:
    given = {
        "subset": data.subset,
        "split": data.split,
        "columns": data.columns != Columns(),
        "max_length": data.max_length,
        "eval.split": data.eval and data.eval.split,
    }
    yield from (key for key, value in given.items() if value)


def diffusion_errors(spec: Spec, graph: ModelGraph) -> Iterator[Diagnostic]:
    model = graph.architecture
    if graph.latent_side is None:
        for path in (path for path, adapter in spec.adapters if isinstance(adapter, SdLora)):
            message = f"sdlora is for a diffusers pipeline, and {model} is not one"
            yield codes.ADAPTER_CONFLICT.at(f"{path}.scheme", message, "use scheme: lora")
        if spec.data and spec.data.resolution:
            yield codes.INVALID_VALUE.at("data.resolution", f"{model} does not train on images", "remove it")
        return
    if not spec.adapters or not all(isinstance(adapter, SdLora) for _, adapter in spec.adapters):
        yield codes.ADAPTER_CONFLICT.at("adapter", f"{model} is trained with sdlora alone", "use scheme: sdlora")
    if spec.model.init == "random":
        yield codes.INVALID_VALUE.at("model.init", "sdlora needs the pipeline's weights", "use pretrained")
    for key in _options_of_rows(spec.data) if spec.data else ():
        yield codes.INVALID_VALUE.at(f"data.{key}", f"data.{key} does not apply to a folder of images", "remove it")


def denoising_forward(spec: Spec, graph: ModelGraph) -> ChosenForward | None:
    """None for a language model."""
    if graph.latent_side is None:
        return None
    loss = DenoisingLoss(latent_side=graph.latent_side, resolution=spec.data.resolution if spec.data else None)
    decision = Decision(subject="loss", choice=loss.kind, reason="the model is a diffusion pipeline's UNet")
    return ChosenForward(Forward(batching="padded", attention="sdpa", loss=loss), (decision,), notes=())
