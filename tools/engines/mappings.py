"""Holds the verdicts, the sizes and the command lines of mappings against an engine."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from shardplan.compiler.devices import GPUS
from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import candidates, judge
from shardplan.schemas.base import GIB
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.serving import ParallelMapping, Verdict, parse_mapping
from shardplan.schemas.serving.shape import ServingShape
from shardplan.schemas.serving.versions import parse_version
from shardplan.serving.command_line import command_words
from shardplan.serving.request import DeployRequest
from shardplan.serving.shapes import load_shape
from tools.engines.oracle import EngineAnswer, Oracle
from tools.engines.tally import Tally

WEIGHTS_TOLERANCE = 0.02
CACHE_TOLERANCE = 0.05
_MEMORY_CODES = {each.slug for each in (codes.WEIGHTS_DO_NOT_FIT, codes.CACHE_DOES_NOT_FIT, codes.MEMORY_UNKNOWN)}
_COMBINED = ("TP=1,PP=3", "TP=2,PP=2", "TP=2,DP=2")
_COMBINED_WITH_EXPERTS = ("TEP=2,DP=2", "TEP=2,DP=2,PP=2", "DEP=2,PP=2")

# Arguments that an edit must translate, remove or add to before the engine starts with them.
_ARGUMENTS = {
    "vllm": (
        "",
        "--all2all-backend deepep_low_latency --max-num-seqs 512",
        "-tp 2 -dp 2 -pp 2 --enable-expert-parallel --enable-eplb --data-parallel-size-local 2",
        "--no-enable-chunked-prefill --max-model-len 40960",
    ),
    "sglang": (
        "",
        "--tp 2 --dp 2 --enable-dp-attention --ep 2 --enable-dp-lm-head --max-running-requests 2",
        "--tp-size 2 --attn-dp-size 2 --pp-size 2 --moe-dense-tp-size 2",
        "--page-size 64 --chunked-prefill-size 1024",
    ),
}
_EDITS = ("TP=1", "TP=4", "TP=2,PP=2", "TP=2,DP=2", "TEP=4", "TEP=2,DP=2", "DEP=1", "DEP=4", "DEP=32")


def engine_of(oracle: Oracle) -> Engine:
    return ENGINES[oracle.release.engine].at(parse_version(oracle.release.version))


def needs_on(engine: Engine, device: str, arguments: str = "") -> Needs:
    memory = int((GPUS[device].memory_gib or 0) * GIB)
    return Needs(engine, Arguments(tuple(shlex.split(arguments))), memory_bytes=memory, device=device)


def sharding_errors(verdict: Verdict) -> list[Diagnostic]:
    """On the meta device everything fits, so the engine has no verdict on memory."""
    return [found for found in verdict.diagnostics if found.severity == "error" and found.code not in _MEMORY_CODES]


def _device_for(shape: ServingShape) -> str:
    stored = shape.quantization
    names = [stored.name, *(each.name for each in stored.exceptions)] if stored else []
    return "b200-180gb" if any("nvfp4" in name for name in names) else "h100-80gb"


def _mappings(shape: ServingShape, counts: Sequence[int]) -> Iterator[ParallelMapping]:
    for gpus in counts:
        yield from candidates(shape, gpus, gpus_per_node=8)
    yield from map(parse_mapping, _COMBINED + (_COMBINED_WITH_EXPERTS if shape.experts else ()))


def _excuse(errors: Sequence[Diagnostic]) -> str | None:
    """The engine builds these on the rank that is asked. docs/serving.md says why they are rejected all the same."""

    def of(error: Diagnostic) -> str | None:
        if error.code == codes.EXPERT_COUNT.slug and "are more than" in error.message:
            return "a GPU without an expert"
        if error.code == codes.QUANTIZATION_BLOCK.slug and error.message.startswith(("the query", "the key/value")):
            return "query, key or value split a block of scales"
        if error.code == codes.QUANTIZATION_BLOCK.slug and "nvfp4 block" in error.message:
            return "a shard loses part of an NVFP4 block's scales"
        if error.code == codes.QUERY_HEADS.slug and "output groups" in error.message:
            return "a GPU without an output group"
        return None

    excuses = [of(error) for error in errors]
    return excuses[0] if excuses and all(excuses) else None


def _compare_sizes(tally: Tally, case: str, verdict: Verdict, answer: EngineAnswer) -> None:
    capacity = verdict.capacity
    if capacity is None or answer.request_bytes is None or answer.weight_bytes is None or answer.context is None:
        return
    tally.size("weights", case, capacity.weight_bytes, answer.weight_bytes, WEIGHTS_TOLERANCE)
    request = capacity.cache_bytes_per_token * answer.context + capacity.cache_bytes_per_request
    tally.size("cache", case, request, answer.request_bytes, CACHE_TOLERANCE)


def _lacks_its_tower(folder: Path, engine: Engine) -> bool:
    """For a config that was cut down to its language model, vLLM would build a tower of made-up sizes."""
    config = json.loads((folder / "config.json").read_text())
    return engine.name == "vllm" and "text_config" in config and "vision_config" not in config


def sweep_model(oracle: Oracle, folder: Path, counts: Sequence[int], tally: Tally) -> None:
    shape, engine = load_shape(str(folder), Path()), engine_of(oracle)
    device = _device_for(shape)
    needs = needs_on(engine, device, "--language-model-only" if _lacks_its_tower(folder, engine) else "")

    def built(mapping: ParallelMapping) -> EngineAnswer:
        request = DeployRequest(str(folder), shape, mapping, "decode", gpus_per_node=mapping.devices, needs=needs)
        return oracle.ask("build", command_words(engine, request), [folder], device)

    if refusal := built(parse_mapping("TP=1")).refusal:
        tally.counts["models that it does not build"] += 1
        print(f"  not built: {folder.name}: {refusal[:160]}")
        return
    tally.counts["models"] += 1
    tally.counts["models without a memory estimate"] += bool(shape.unknown)
    for mapping in _mappings(shape, counts):
        case, verdict, answer = f"{folder.name} {mapping.label}", judge(shape, mapping, needs), built(mapping)
        errors = sharding_errors(verdict)
        tally.verdict(case, errors, answer.refusal, _excuse(errors))
        _compare_sizes(tally, case, verdict, answer)


def sweep_command_lines(oracle: Oracle, folder: Path, tally: Tally) -> None:
    """Each valid mapping, written over other arguments for each phase, must pass the engine's checks of them."""
    shape, engine = load_shape(str(folder), Path()), engine_of(oracle)
    for arguments in _ARGUMENTS[engine.name]:
        needs = needs_on(engine, _device_for(shape), arguments)
        for mapping in map(parse_mapping, _EDITS):
            if sharding_errors(judge(shape, mapping, needs)):
                continue
            request = DeployRequest(str(folder), shape, mapping, "decode", gpus_per_node=mapping.devices, needs=needs)
            for each in (request, replace(request, phase="prefill")):
                words = command_words(engine, each)
                tally.verdict(shlex.join(words), [], oracle.ask("parse", words, [folder], needs.device).refusal)
