"""Writes a mapping and an adapter into the arguments of vLLM."""

import json

from shardplan.compiler.serving.arguments import Arguments, as_amount, listing, option, switch
from shardplan.compiler.serving.engines.vllm import (
    BATCHED_BACKEND_TOKENS,
    ELASTIC_EXPERTS,
    EXPERT_BALANCING,
    EXTERNAL_BALANCING,
    HYBRID_BALANCING,
    MEMORY,
    TOKENS,
    WITHOUT_CHUNKS,
    uses_batched_backend,
)
from shardplan.compiler.serving.engines.vllm_adapters import MIXED_EXPERT_FORMATS
from shardplan.schemas.serving import DEP, TP, ParallelMapping, mapping_of
from shardplan.serving.writer import (
    PREFILL_TOKENS_PER_RANK,
    ArgumentWriter,
    Launch,
    NamedAdapter,
    described_adapter,
    has_stale_limits,
    same_layout,
    with_leading_flags,
    with_listed,
)

TENSOR = option("--tensor-parallel-size", "-tp")
DATA = option("--data-parallel-size", "-dp", "--dp")
EXPERT = switch("--enable-expert-parallel", "-ep")
PIPELINE = option("--pipeline-parallel-size", "-pp", "--pp")
LOCAL_DATA = option("--data-parallel-size-local", "-dpl")
OTHER_AXES = (
    option("--prefill-context-parallel-size", "-pcp"),
    option("--decode-context-parallel-size", "-dcp"),
)
# Every edit removes these. `--tp` is among them because Dynamo's worker does not accept that abbreviation.
OUTDATED = (option("--tp"), switch("--no-enable-expert-parallel"))
NEED_EXPERT_PARALLEL = (
    EXPERT_BALANCING,
    option("--eplb-config"),
    option("--num-redundant-experts"),
    ELASTIC_EXPERTS,
)
NEED_ATTENTION_DP = (
    EXTERNAL_BALANCING,
    option("--data-parallel-rank", "-dpn"),
    option("--data-parallel-start-rank", "-dpr"),
)
BATCH = option("--max-num-seqs")
ADAPTERS = listing("--lora-modules")


def _longest_request(arguments: Arguments, launch: Launch) -> int:
    return as_amount(arguments.value(MEMORY.context) or "", MEMORY.units) or launch.shape.context or 0


def _prefill_tokens(arguments: Arguments, launch: Launch) -> int:
    """The limit is per rank. Without chunked prefill, vLLM refuses one that is below the longest request."""
    longest = _longest_request(arguments, launch) if arguments.has(WITHOUT_CHUNKS) else 0
    return max(PREFILL_TOKENS_PER_RANK, longest)


def _write_limits(arguments: Arguments, launch: Launch, previous: ParallelMapping | None) -> Arguments:
    mapping, tokens = launch.mapping, _prefill_tokens(arguments, launch)
    if launch.phase == "prefill":
        return arguments.setting(BATCH, mapping.attention_dp_size).setting(TOKENS, tokens)
    found = (arguments.value(BATCH), arguments.value(TOKENS))
    if has_stale_limits(launch, previous, found, lambda each: (each.attention_dp_size, tokens)):
        return arguments.without(BATCH, TOKENS)
    # vLLM refuses a batch limit above its token limit, whose default this mapping may lower.
    batch = arguments.number(BATCH, 0) or 0
    is_lowered = uses_batched_backend(arguments, mapping.expert_split > 1, mapping.attention_dp_size)
    if is_lowered and batch > BATCHED_BACKEND_TOKENS and not (arguments.has(TOKENS) or arguments.has(WITHOUT_CHUNKS)):
        return arguments.adding(TOKENS, batch)
    return arguments


def _write(arguments: Arguments, launch: Launch) -> Arguments:
    mapping = launch.mapping
    edited = arguments.without(DATA, EXPERT, PIPELINE, LOCAL_DATA, *OTHER_AXES, *OUTDATED)
    edited = _write_limits(edited.setting(TENSOR, mapping.tensor_size), launch, mapping_in(arguments))
    edited = edited.updating(option("--nnodes"), launch.nodes)
    if mapping.expert_split == 1:
        edited = edited.without(*NEED_EXPERT_PARALLEL)
    if mapping.attention_dp_size == 1:
        edited = edited.without(*NEED_ATTENTION_DP)
    if isinstance(mapping, DEP) or mapping.attention_dp_size > 1:
        edited = edited.adding(DATA, mapping.attention_dp_size)
    if not isinstance(mapping, TP):
        edited = edited.adding(EXPERT)
    if mapping.stages > 1:
        edited = edited.adding(PIPELINE, mapping.stages)
    # These two count the data-parallel ranks of one node, so each node must hold whole ranks.
    ranks_on_node, remainder = divmod(mapping.attention_dp_size, launch.nodes)
    if launch.nodes > 1 and not remainder and (edited.has(HYBRID_BALANCING) or arguments.has(LOCAL_DATA)):
        return edited.adding(LOCAL_DATA, ranks_on_node)
    return edited.without(HYBRID_BALANCING)


def mapping_in(arguments: Arguments) -> ParallelMapping | None:
    """The mapping that the arguments set, or None if their layout has no label."""
    tensor, data, stages = (arguments.number(flag, 1) or 0 for flag in (TENSOR, DATA, PIPELINE))
    if any(arguments.number(axis, 1) != 1 for axis in OTHER_AXES):
        return None
    if arguments.has(EXPERT) and arguments.has(DATA) and tensor == data == stages == 1:
        return DEP(devices=1)
    return mapping_of(tensor, data, stages, arguments.has(EXPERT))


def _has_mapping(arguments: Arguments, launch: Launch) -> bool:
    return same_layout(mapping_in(arguments), launch.mapping)


def _name_adapter(arguments: Arguments, launch: Launch, adapter: NamedAdapter) -> Arguments:
    described: dict[str, object] = {"name": adapter.name, "path": adapter.path}
    if arguments.has(MIXED_EXPERT_FORMATS) and "fused_experts" in adapter.settings.features:
        described["is_3d_lora_weight"] = True
    # vLLM reads an entry as JSON if it has a comma.
    is_plain = len(described) == 2 and "," not in adapter.path
    entry = f"{adapter.name}={adapter.path}" if is_plain else json.dumps(described)
    listed = arguments.items(ADAPTERS)
    others = [each for each in listed if described_adapter(each, "name", "path").get("name") != adapter.name]
    return with_listed(arguments, ADAPTERS, [*others, entry])


WRITER = ArgumentWriter(
    model_flag=option("--model"),
    settings_file_flag=option("--config"),
    worker_file_flag=option("--config"),
    with_settings=with_leading_flags,
    limit_flags=(BATCH, TOKENS),
    has_mapping=_has_mapping,
    write_for_dynamo=_write,
    server_command=("vllm", "serve"),
    write_for_server=_write,
    name_adapter=_name_adapter,
)
