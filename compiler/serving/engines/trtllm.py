"""The sharding rules and memory flags of TensorRT-LLM's PyTorch backend.

A setting can be given as a plain flag or as an override, and the override wins. Dynamo's worker takes overrides as
JSON in `--override-engine-args` or as `--trtllm.KEY` flags. `trtllm-serve` takes them as `--set KEY=VALUE`.
"""

from shardplan.compiler.serving.arguments import Arguments, Flag, as_amount, as_json_object, option, switch
from shardplan.compiler.serving.engine import AdapterLimits, Engine, EngineStart
from shardplan.compiler.serving.engine_rules import AdapterSlots, EngineRules, MlpSharding
from shardplan.compiler.serving.memory_settings import MemoryFlags
from shardplan.compiler.serving.shard_counts import is_deepseek_style
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostics

JSON_OVERRIDES = option("--override-engine-args")
DOTTED_OVERRIDES = option("--trtllm")
SERVER_OVERRIDES = option("--set")
WORKER_FILE = option("--extra-engine-args")
SERVER_FILE = option("--config", "--extra_llm_api_options")
ATTENTION_DP = switch("--enable_attention_dp")
TENSOR = option("--tp_size", "--tensor_parallel_size")
EXPERT = option("--ep_size", "--moe_expert_parallel_size", "--expert-parallel-size")
BATCH = option("--max_batch_size")
TOKENS = option("--max_num_tokens")
FREE_SHARE = option("--free_gpu_memory_fraction", "--kv_cache_free_gpu_memory_fraction")

MEMORY = MemoryFlags(
    context=option("--max_seq_len"),
    cache_dtype=option("--kv_cache_dtype"),
    free_share=FREE_SHARE,
    unmodelled=(WORKER_FILE, SERVER_FILE),
)

# Each table leads from an override's key to the plain flag for the same setting.
OTHER_AXES = {
    "pipeline_parallel_size": option("--pipeline_parallel_size", "--pp_size"),
    "context_parallel_size": option("--context_parallel_size", "--cp_size"),
}
SIZE_FLAGS = {"tensor_parallel_size": TENSOR, "moe_expert_parallel_size": EXPERT, **OTHER_AXES}
LIMIT_FLAGS = {"max_batch_size": BATCH, "max_num_tokens": TOKENS}
_MEMORY_FLAGS = {
    "max_seq_len": MEMORY.context,
    "kv_cache_config.dtype": MEMORY.cache_dtype,
    "kv_cache_config.free_gpu_memory_fraction": FREE_SHARE,
}

CONTEXT_PARALLEL_CONFIG = "cp_config"
# The overrides that `deploy` replaces or removes, whatever the mapping.
MAPPING_KEYS = (*SIZE_FLAGS, "moe_tensor_parallel_size", "enable_attention_dp", CONTEXT_PARALLEL_CONFIG)


def dotted(key: str) -> Flag:
    return option(f"--trtllm.{key}")


def json_overrides(arguments: Arguments) -> dict[str, object] | None:
    """The object in `--override-engine-args`: empty without that flag, and None if its value is not a JSON object."""
    return as_json_object(arguments.value(JSON_OVERRIDES) or "{}")


def _nested(settings: object, key: str) -> object:
    for name in key.split("."):
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def override(arguments: Arguments, key: str) -> object:
    """The value that an override in any form gives to `key`, or None. Dots in `key` lead into nested settings."""
    if (found := _nested(json_overrides(arguments), key)) is not None:
        return found
    for assignment in reversed(arguments.values(SERVER_OVERRIDES)):
        name, _, value = assignment.partition("=")
        if name == key:
            return value
        if key.startswith(f"{name}.") and (found := _nested({name: as_json_object(value)}, key)) is not None:
            return found
    return arguments.value(dotted(key))


def _argument_errors(arguments: Arguments) -> Diagnostics:
    overrides = json_overrides(arguments)
    if overrides is None:
        message = "the value of --override-engine-args is not a JSON object"
        return (codes.CANNOT_EDIT.at("", message, "write the JSON out in full, without variables"),)
    if overrides and arguments.without(*map(dotted, MAPPING_KEYS)).has(DOTTED_OVERRIDES):
        message = "the worker has both --override-engine-args and --trtllm.* flags, and exits when given both"
        return (codes.CANNOT_EDIT.at("", message, "move the --trtllm.* settings into the JSON"),)
    return ()


def as_flags(arguments: Arguments) -> Arguments:
    """The arguments without overrides. Those that set a parallel size, a limit or memory become plain flags."""
    plain = arguments.without(JSON_OVERRIDES, DOTTED_OVERRIDES, SERVER_OVERRIDES)
    for key, flag in (SIZE_FLAGS | LIMIT_FLAGS | _MEMORY_FLAGS).items():
        if (value := override(arguments, key)) is not None:
            plain = plain.setting(flag, value)
    if (attention_dp := override(arguments, "enable_attention_dp")) is not None:
        plain = plain.without(ATTENTION_DP)
        if str(attention_dp).lower() == "true":
            plain = plain.adding(ATTENTION_DP)
    unused_axes = [axis for axis in OTHER_AXES.values() if plain.value(axis) == "1"]
    return plain.without(*unused_axes)


def _rules(start: EngineStart) -> EngineRules:
    mlp_sharding: MlpSharding = "whole_blocks" if is_deepseek_style(start.shape) else "tensor"
    refusal = ("data-parallel attention takes all of a stage's GPUs or none", "leave DP out, or use DEP")
    slots = None
    if start.adapter:
        count = str(override(start.arguments, "lora_config.max_loras"))
        slots = AdapterSlots(count=as_amount(count, {}) or 1, rank=start.adapter.rank, expert_rank=0)
    return EngineRules(
        refusal=refusal if start.mapping.data_groups > 1 else None,
        dense_sharding=mlp_sharding,
        shared_sharding=mlp_sharding,
        tower_sharding="replicated",
        vocabulary="padded_to_fit",
        adapter_slots=slots,
    )


ENGINE = Engine(
    name="trtllm",
    title="TensorRT-LLM",
    newest=(1, 3, 0),
    memory_flags=MEMORY,
    rules=_rules,
    adapter_limits=lambda version, shape: AdapterLimits(features=frozenset({"rslora", "fused_qkv", "fused_mlp"})),
    with_adapter=lambda start, adapter: start.arguments,  # the folder and the rank are one override
    argument_errors=_argument_errors,
    as_flags=as_flags,
)
