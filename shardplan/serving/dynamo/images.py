"""Tells which release of an engine a worker runs, from its image."""

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.serving.versions import Version, parse_version, version_text
from shardplan.serving.dynamo.workers import Worker
from shardplan.serving.engines.sglang import ATTENTION_DATA, HAS_ATTENTION_DATA

# What each minor release of the ai-dynamo package pins. The rules of TensorRT-LLM do not depend on its release.
_PINNED: dict[tuple[int, int], dict[str, Version]] = {
    (1, 0): {"vllm": (0, 16, 0), "sglang": (0, 5, 9)},
    (1, 1): {"vllm": (0, 19, 0), "sglang": (0, 5, 10)},
    (1, 2): {"vllm": (0, 20, 1), "sglang": (0, 5, 11)},
    (1, 3): {"vllm": (0, 23, 0), "sglang": (0, 5, 14)},
    (1, 4): {"vllm": (0, 26, 0), "sglang": (0, 5, 16)},
    (1, 5): {"vllm": (0, 28, 0), "sglang": (0, 5, 18)},
    (1, 6): {"vllm": (0, 31, 0), "sglang": (0, 5, 21)},
}
_OLDEST, _NEWEST = min(_PINNED), max(_PINNED)
_OWN_IMAGES = {"vllm": ("vllm-openai", "vllm"), "sglang": ("sglang",)}


def _name_and_version(image: str) -> tuple[str, Version | None]:
    name, _, tag = image.partition("@")[0].rpartition("/")[2].partition(":")
    return name, parse_version(tag)


def release_of(worker: Worker, engine: Engine, arguments: Arguments) -> tuple[Version | None, Diagnostics]:
    """With a note if the image does not tell. The worker is then taken to be of the newest known Dynamo."""
    if engine.name not in _OWN_IMAGES:
        return None, ()
    image = str(worker.container.get("image") or "")
    name, tagged = _name_and_version(image)
    # A much higher number is a date, as in 25.10.
    if tagged and name in _OWN_IMAGES[engine.name] and tagged[0] <= engine.newest[0] + 1:
        return tagged, ()
    is_dynamo = name.startswith(f"{engine.name}-runtime")
    if tagged and is_dynamo and (pinned := _PINNED.get(max(tagged[:2], _OLDEST))):
        return pinned[engine.name], ()
    assumed = _PINNED[_NEWEST][engine.name]
    if tagged and is_dynamo and tagged[0] <= _NEWEST[0] + 1:  # it is newer than the table
        assumed = engine.newest
    elif engine.name == "sglang" and arguments.has(ATTENTION_DATA):
        assumed = max(assumed, HAS_ATTENTION_DATA)
    message = f"the release in the image {image} is not known, so {engine.title} {version_text(assumed)} is assumed"
    return assumed, (codes.ENGINE_VERSION.at(worker.path, message, "name it with --engine-version"),) if image else ()
