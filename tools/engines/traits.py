"""Learns what the engines' classes do differently for each architecture, and writes the compiler's table of that."""

import hashlib
import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from transformers.models.auto import modeling_auto

from shardplan.compiler.serving.engines.trait_table import TRAITS
from shardplan.schemas.serving.versions import parse_version
from shardplan.serving.engines import WRITERS
from shardplan.serving.engines.sglang import HAS_ATTENTION_DATA
from tools.engines.configs import Config, written
from tools.engines.environments import ENVIRONMENTS, Release
from tools.engines.mappings import engine_of
from tools.engines.oracle import EngineAnswer, Oracle
from tools.engines.tally import Tally

# For each trait, the architectures that have it.
Table = dict[str, set[str]]

_TABLE_FILE = Path(__file__).parents[2] / "compiler" / "serving" / "engines" / "trait_table.py"
# Draft models for speculative decoding, and models that do not generate text, are never the model of a mapping.
_NOT_SERVED = re.compile(
    r"MTP|Draft|DSpark|DFl|[Ee]agle|NextN|Assistant|XPress|Embedding|Reward|Classification|(?<!LMHead)(?<!Chat)Model$"
)
_TOWER_HEADS = ("num_attention_heads", "num_heads", "vt_num_attention_heads")


def _without_state_type(config: Config) -> Config:
    """The trait is what the class picks if its config does not."""
    return {key: value for key, value in config.items() if not key.startswith("mamba_ssm_")}


def _configs(folders: Sequence[Path]) -> Iterator[tuple[str, Config]]:
    """The given configs, and then the defaults of each architecture in transformers."""
    for folder in folders:
        config = json.loads((folder / "config.json").read_text(), object_hook=_without_state_type)
        yield config["architectures"][0], config
    kinds = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    for model_type, name in (pair for kind in kinds for pair in kind.items()):
        yield name, {"model_type": model_type, "architectures": [name], "dtype": "bfloat16"}


def _with_one_kv_head(config: Any) -> Config:
    if "text_config" in config:
        return {**config, "text_config": _with_one_kv_head(config["text_config"])}
    return {**config, "num_key_value_heads": 1}


def _with_one_tower_head(config: Any) -> Config:
    return {**config, "vision_config": config.get("vision_config", {}) | dict.fromkeys(_TOWER_HEADS, 1)}


def _described(oracle: Oracle, config: Config, *flags: str) -> EngineAnswer:
    name = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:16]  # SGLang remembers a config by its path
    folder = written(ENVIRONMENTS / "inputs" / "probes" / name, config)
    start = WRITERS[oracle.release.engine].server_command
    ask = partial(oracle.ask, "describe", [*start, str(folder), *flags], [folder])
    # Some formats need the newer GPU, and on that some classes need a library that is left out.
    answer = ask("b200-180gb")
    return ask("h100-80gb") if answer.refusal else answer


def _tensor_traits(oracle: Oracle, config: Config) -> dict[str, bool]:
    answer, replicates = _described(oracle, _with_one_kv_head(config), "-tp", "2"), True
    if answer.refusal:
        answer = _described(oracle, config, "-tp", "2")
        replicates = bool(answer.refusal or _described(oracle, _with_one_kv_head(config)).refusal)
    if answer.refusal:
        return {}
    traits = answer.traits | {"no_kv_replication": not replicates, "tower_fallback": False}
    if traits.pop("shards_tower"):
        uneven = _described(oracle, _with_one_tower_head(config), "-tp", "2")
        traits["tower_fallback"] = uneven.traits.get("whole_tower", False)
    return traits


def _probe_vllm(oracle: Oracle, config: Config) -> Mapping[str, bool]:
    """Seven GPUs divide hardly any size, so they show which sizes a class wants divided."""
    if not (traits := _tensor_traits(oracle, config)):
        return {}
    stages = _described(oracle, config, "-pp", "7")
    even_stages = _described(oracle, config, "-pp", "4") if stages.refusal else stages
    spread = _described(oracle, config, "-tp", "2", "-dp", "2", "-ep")
    has_experts = not spread.refusal
    counts_all_gpus = has_experts and bool(stages.refusal) and not even_stages.refusal
    is_even = has_experts and not counts_all_gpus and bool(_described(oracle, config, "-dp", "7", "-ep").refusal)
    is_even = is_even and not _described(oracle, config, "-dp", "2", "-ep").refusal
    sizes = {"all_gpus_divide_experts_width": counts_all_gpus, "even_experts": is_even}
    return traits | even_stages.traits | spread.traits | sizes


def _probe_sglang(oracle: Oracle, config: Config) -> Mapping[str, bool]:
    is_old = engine_of(oracle).version < HAS_ATTENTION_DATA
    attention = ("--dp-size", "2", "--enable-dp-attention") if is_old else ("--attn-dp-size", "2")
    tower = _described(oracle, config, "--tp-size", "2").traits
    return tower and tower | _described(oracle, config, "--tp-size", "2", *attention).traits


def _observed(oracle: Oracle, folders: Sequence[Path]) -> dict[str, dict[str, bool]]:
    """Some traits show in a class. The others need a config that the engine builds."""
    answer = oracle.ask("classes")
    if not answer.classes:
        raise SystemExit(f"{oracle.release} did not list its architectures: {answer.refusal}")
    found = {name: traits for name, traits in answer.classes.items() if not _NOT_SERVED.search(name)}
    unbuilt = set(found)
    probe = _probe_vllm if oracle.release.engine == "vllm" else _probe_sglang
    for name, config in _configs(folders):
        if name in unbuilt and (traits := probe(oracle, config)):
            found[name] = {**found[name], **traits}
            unbuilt.remove(name)
    return found


def recorded_table(release: Release) -> Table:
    recorded = TRAITS.get(release.engine, {}).get(parse_version(release.version) or (0, 0, 0), {})
    return {trait: set(names.split()) for trait, names in recorded.items()}


def updated_table(oracle: Oracle, folders: Sequence[Path]) -> Table:
    """An architecture that no config built this time keeps what is recorded of it."""
    table = recorded_table(oracle.release)
    for name, traits in _observed(oracle, folders).items():
        for trait, has_it in traits.items():
            names = table.setdefault(trait, set())
            (names.add if has_it else names.discard)(name)
    return table


def compare_table(oracle: Oracle, folders: Sequence[Path], tally: Tally) -> None:
    recorded = recorded_table(oracle.release)
    for trait, names in updated_table(oracle, folders).items():
        tally.counts[trait] = len(names)
        if differing := names ^ recorded.get(trait, set()):
            tally.fail("OUTDATED TABLE", trait, f"{', '.join(sorted(differing))}: run with --update")


def write_tables(tables: Mapping[Release, Table]) -> None:
    lines = [
        '"""The architectures that have each trait. `scripts/test-engines --update` writes this file."""',
        "",
        "from shardplan.schemas.serving.versions import Version",
        "",
        "TRAITS: dict[str, dict[Version, dict[str, str]]] = {",
    ]
    indent = " " * 16
    for engine in dict.fromkeys(release.engine for release in tables):
        lines.append(f'    "{engine}": {{')
        for release in (each for each in tables if each.engine == engine):
            lines.append(f"        {parse_version(release.version)}: {{")
            for trait, names in sorted(tables[release].items()):
                wrapped = textwrap.wrap(" ".join(sorted(names)), 120, initial_indent=indent, subsequent_indent=indent)
                lines += [f'            "{trait}": """', *wrapped, '            """,'] if names else []
            lines.append("        },")
        lines.append("    },")
    _TABLE_FILE.write_text("\n".join([*lines, "}", ""]))
