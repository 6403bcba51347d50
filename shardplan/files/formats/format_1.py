"""Migrates files of format 1 to format 2.

The runtime of format 1 made some choices that a plan now states. They are spelled out here as that runtime made them,
and not taken from the compiler's passes, so that an old plan runs as it did even after those passes change.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardplan.compiler.identity import digest
from shardplan.schemas.base import Versioned
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData

Json = dict[str, Any]

_LORA_SCHEMES = ("lora", "qlora", "sdlora")


def fingerprint_of(plan: Mapping[str, Any]) -> str:
    """Format 1 hashed every other field, the estimates and diagnostics included."""
    return digest({key: value for key, value in plan.items() if key != "fingerprint"})


def _without(content: Json, *keys: str) -> Json:
    return {key: value for key, value in content.items() if key not in keys}


def _with_family(model: Json, latent_side: int | None) -> Json:
    """`model` is a graph, or the model of a plan."""
    if latent_side is not None:
        family = {"kind": "unet", "latent_side": latent_side}
    else:
        kind = "own_module" if model.get("own_module") else "language_model"
        family = {"kind": kind, "vocab_size": model["vocab_size"]}
    return _without(model, "own_module", "latent_side", "vocab_size") | {"family": family}


def _trace(trace: Json, probe: Json) -> Json:
    """Format 1's `varlen` repeated the keys and values, so its trace also serves for `sdpa`."""
    not_in_strips = "eager" if probe.get("eager_attention", True) else "sdpa"
    return _without(trace, "in_strips") | {"attention": "strips" if trace["in_strips"] else not_in_strips}


def _lock(lock: Json) -> Json:
    graph = _with_family(lock["graph"], lock["graph"].get("latent_side"))
    if activations := graph.get("activations"):
        traces = [_trace(each, graph["probe"]) for each in activations["traces"]]
        graph["activations"] = activations | {"traces": traces}
    if graph["family"]["kind"] != "language_model":
        graph["probe"] = None
    return lock | {"graph": graph}


def _objective(loss: Json) -> Json:
    if loss["kind"] == "scores":
        return {"name": "scoring", "outputs": loss["outputs"]}
    if loss["kind"] == "denoising":
        return {"name": "diffusion", "resolution": loss["resolution"]}
    return {"name": "sft"}


def _origin(parameter: Json, init: str) -> object:
    origin = parameter["origin"]
    if not isinstance(origin, str):
        is_dora_magnitude = parameter["name"].endswith(".lora_magnitude_vector.default.weight")
        return {"kind": "computed"} if is_dora_magnitude else origin
    if init == "pretrained":
        return {"kind": "stored", "base_name": origin}
    return {"kind": "model_init", "base_name": origin, "fallback": {"kind": "normal", "std": 0.02}}


def _parameter_groups(plan: Json) -> list[Json]:
    weight_decay = plan["training"]["optimizer"]["weight_decay"]
    by_decay = defaultdict(list)
    for parameter in plan["layout"]["parameters"]:
        if parameter["trainable"]:
            by_decay[weight_decay if len(parameter["shape"]) > 1 else 0.0].append(parameter["name"])
    return [{"weight_decay": decay, "parameters": names} for decay, names in by_decay.items()]


def _unfused_layers(plan: Json) -> Iterator[str]:
    yield from (styled["name"].removesuffix(".base_layer") for styled in plan["layout"]["tensor_styles"])
    for adapter in plan["adapters"]:
        if adapter["scheme"] in _LORA_SCHEMES:
            if adapter["dora"] or (adapter["dropout"] and adapter["dropout_position"] == "post"):
                yield from adapter["modules"]
            if adapter["position_strategy"] == "biasadd":
                yield from adapter["positioned"]
            yield from (layer["name"] for layer in adapter["split"])
            yield from adapter["quantized"]
        elif adapter["scheme"] == "ia3":
            yield from (layer["name"] for layer in adapter["layers"] if layer["side"] == "outputs")
        elif adapter["scheme"] == "adapter":
            yield from (site["after"] for site in adapter["sites"])


def _fused_lora(plan: Json) -> list[str]:
    unfused = set(_unfused_layers(plan))
    loras = (adapter for adapter in plan["adapters"] if adapter["scheme"] in _LORA_SCHEMES)
    return [name for lora in loras for name in lora["modules"] if name not in unfused]


def _plan(plan: Json) -> Json:
    loss, precision = plan["forward"]["loss"], plan["precision"]
    objective = _objective(loss)
    on_cpu = plan["cluster"]["device_type"] == "cpu"
    parameters = [each | {"origin": _origin(each, plan["model"]["init"])} for each in plan["layout"]["parameters"]]
    kernels = {"loss": loss if objective["name"] == "sft" else None, "fused_lora": _fused_lora(plan)}
    return plan | {
        "backend": {"collectives": "send_recv" if on_cpu else "native", "keeps_freed_memory": on_cpu},
        "dtypes": {"storage": "fp32", "compute": precision, "reduction": "fp32", "matmul": precision},
        "objective": objective,
        "parameter_groups": _parameter_groups(plan),
        "forward": plan["forward"] | kernels,
        "model": _with_family(plan["model"], loss.get("latent_side")),
        "layout": plan["layout"] | {"parameters": parameters},
    }


def _prepared_data(prepared: Json) -> Json:
    return _without(prepared, "cut") | {"truncated": prepared["cut"]}


# Any other record differs only in its version number.
_MIGRATIONS: Mapping[type[Versioned], Callable[[Json], Json]] = {
    Plan: _plan,
    ModelLock: _lock,
    PreparedData: _prepared_data,
}


def migrate(content: Json, record: type[Versioned]) -> Json:
    migrated = _MIGRATIONS[record](content) if record in _MIGRATIONS else content
    return migrated | {"format_version": 2}
