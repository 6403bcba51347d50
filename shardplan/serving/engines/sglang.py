"""Writes a mapping and an adapter into the arguments of SGLang."""

import json
from functools import partial

from shardplan.compiler.serving.arguments import Arguments, option, switch
from shardplan.compiler.serving.engines.sglang import (
    ALL_TO_ALL,
    DENSE_TENSOR,
    LORA_PATHS,
    LORA_SLOTS,
    REDUNDANT_EXPERTS,
    uses_all_to_all,
)
from shardplan.compiler.serving.matrices import round_up
from shardplan.schemas.serving import DEP, TP, ParallelMapping, mapping_of
from shardplan.schemas.serving.shape import CompressedAttention, ServingShape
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

# --attn-dp-size replaces the pair --dp-size N --enable-dp-attention. The releases between these two take both.
HAS_ATTENTION_DATA = (0, 5, 22)
_LACKS_THE_PAIR = (1, 0, 0)
# SGLang's default chunk sizes on a GPU of 40 GiB and on one of 80 GiB.
_SMALL_CHUNK, _USUAL_CHUNK = 4096, 8192

TENSOR = option("--tp-size", "--tp", "--tensor-parallel-size")
EXPERT = option("--ep-size", "--ep", "--expert-parallel-size")
DATA = option("--dp-size", "--dp", "--data-parallel-size")
DATA_IS_ATTENTION = switch("--enable-dp-attention")
ATTENTION_DATA = option("--attn-dp-size", "--attention-data-parallel-size")
PIPELINE = option("--pp-size", "--pp", "--pipeline-parallel-size")
OTHER_AXES = (
    option("--dcp-size", "--decode-context-parallel-size"),
    option("--attn-cp-size", "--attention-context-parallel-size"),
    option("--moe-dp-size", "--moe-data-parallel-size"),
)
NEED_EXPERT_PARALLEL = (
    ALL_TO_ALL,
    REDUNDANT_EXPERTS,
    option("--deepep-mode"),
    switch("--enable-deepep-moe"),
    switch("--enable-ep-moe"),
    switch("--enable-eplb"),
    switch("--enable-two-batch-overlap"),
)
NEED_ATTENTION_DP = (switch("--enable-dp-lm-head"), switch("--enable-tp-lm-head-all-to-all"))
LOADED_ADAPTERS = option("--max-loaded-loras")
BATCH = option("--max-running-requests")
TOKENS = option("--chunked-prefill-size")


def _prefill_limits(mapping: ParallelMapping) -> tuple[int, int]:
    """The batch and token limits. Both are totals, which SGLang divides among the attention ranks."""
    return mapping.attention_dp_size, PREFILL_TOKENS_PER_RANK * mapping.attention_dp_size


def _page_size(arguments: Arguments, shape: ServingShape) -> int:
    """The kernels of sparse and of compressed attention fix it."""
    if isinstance(shape.attention, CompressedAttention):
        return 256
    return arguments.number(option("--page-size"), 0) or (64 if shape.attention and shape.attention.indexer else 1)


def _with_whole_pages(arguments: Arguments, launch: Launch) -> Arguments:
    """SGLang refuses to start unless each attention rank's share of a chunk is whole pages."""
    ranks, page = launch.mapping.attention_dp_size, _page_size(arguments, launch.shape)
    given = arguments.number(TOKENS, 0)
    if given is None or not launch.shape.experts or arguments.value(option("--disaggregation-mode")) == "decode":
        return arguments
    if ranks == 1 or page == 1 or (given or _SMALL_CHUNK) % (ranks * page) == 0:
        return arguments
    return arguments.setting(TOKENS, round_up(given or _USUAL_CHUNK, ranks * page))


def _write_limits(arguments: Arguments, launch: Launch, previous: ParallelMapping | None) -> Arguments:
    batch, tokens = _prefill_limits(launch.mapping)
    if launch.phase == "prefill":
        return arguments.setting(BATCH, batch).setting(TOKENS, tokens)
    if has_stale_limits(launch, previous, (arguments.value(BATCH), arguments.value(TOKENS)), _prefill_limits):
        return arguments.without(BATCH, TOKENS)
    # A rank whose share of the batch rounds to nothing cannot start.
    given = arguments.number(BATCH, batch)
    if given and given < batch:
        arguments = arguments.setting(BATCH, batch)
    return _with_whole_pages(arguments, launch)


def _with_data_parallelism(edited: Arguments, launch: Launch, had_the_pair: bool) -> Arguments:
    mapping = launch.mapping
    ranks = mapping.attention_dp_size
    if ranks == 1 and not isinstance(mapping, DEP):
        return edited
    if not launch.shape.experts:
        return edited.adding(DATA, ranks)
    if launch.version < HAS_ATTENTION_DATA or (had_the_pair and launch.version < _LACKS_THE_PAIR):
        return edited.adding(DATA, ranks).adding(DATA_IS_ATTENTION)
    return edited.adding(ATTENTION_DATA, ranks)


def _write(arguments: Arguments, launch: Launch) -> Arguments:
    mapping = launch.mapping
    # The tensor-parallel size counts the attention ranks too, but not whole copies of a model.
    tensor = mapping.stage_devices if launch.shape.experts else mapping.tensor_size
    edited = arguments.without(EXPERT, DATA, DATA_IS_ATTENTION, ATTENTION_DATA, PIPELINE, *OTHER_AXES)
    edited = _write_limits(edited.setting(TENSOR, tensor), launch, mapping_in(arguments))
    edited = edited.updating(option("--nnodes"), launch.nodes)
    if edited.value(DENSE_TENSOR) != "1":  # the only other value that SGLang takes is the default
        edited = edited.without(DENSE_TENSOR)
    if mapping.expert_split == 1:
        edited = edited.without(*NEED_EXPERT_PARALLEL)
    if mapping.attention_dp_size == 1 or not launch.shape.experts:
        edited = edited.without(*NEED_ATTENTION_DP)
    if not isinstance(mapping, TP):
        edited = edited.adding(EXPERT, mapping.stage_devices)
    edited = _with_data_parallelism(edited, launch, arguments.has(DATA_IS_ATTENTION))
    return edited.adding(PIPELINE, mapping.stages) if mapping.stages > 1 else edited


def mapping_in(arguments: Arguments, has_experts: bool = True) -> ParallelMapping | None:
    """The mapping that the arguments set, or None if their layout has no label."""
    size, expert, data, stages = (arguments.number(flag, 1) or 0 for flag in (TENSOR, EXPERT, DATA, PIPELINE))
    has_all_to_all = uses_all_to_all(arguments)  # which spreads the experts over all GPUs
    if any(arguments.number(axis, 1) != 1 for axis in OTHER_AXES) or not (has_all_to_all or expert in (1, size)):
        return None
    spreads_experts = has_all_to_all or (arguments.has(EXPERT) and expert == size)
    if not (arguments.has(ATTENTION_DATA) or arguments.has(DATA_IS_ATTENTION)):
        return None if has_experts and data != 1 else mapping_of(size, data, stages, spreads_experts)
    ranks = arguments.number(ATTENTION_DATA, data) or 0
    if not (ranks and has_experts) or size % ranks or (data != 1 and not arguments.has(DATA_IS_ATTENTION)):
        return None
    if size == stages == 1:
        return DEP(devices=1)
    return mapping_of(size // ranks, ranks, stages, spreads_experts)


def _has_mapping(arguments: Arguments, launch: Launch) -> bool:
    too_new = arguments.has(ATTENTION_DATA) and launch.version < HAS_ATTENTION_DATA
    too_old = arguments.has(DATA_IS_ATTENTION) and launch.version >= _LACKS_THE_PAIR
    found = mapping_in(arguments, launch.shape.experts is not None)
    return same_layout(found, launch.mapping) and not (too_new or too_old)


def _name_adapter(arguments: Arguments, launch: Launch, adapter: NamedAdapter) -> Arguments:
    described = partial(described_adapter, name_key="lora_name", path_key="lora_path")
    entries = [each for each in arguments.items(LORA_PATHS) if described(each).get("lora_name") != adapter.name]
    entries.append(f"{adapter.name}={adapter.path}")
    if launch.shape.experts and launch.mapping.attention_dp_size > 1:  # every rank must then keep them all loaded
        entries = [json.dumps(described(each) | {"pinned": True}) for each in entries]
        if arguments.has(LORA_SLOTS):  # one slot must stay free
            arguments = arguments.at_least(LORA_SLOTS, len(entries) + 1)
    if arguments.has(LOADED_ADAPTERS):
        arguments = arguments.at_least(LOADED_ADAPTERS, max(len(entries), arguments.number(LORA_SLOTS, 0) or 0))
    return with_listed(arguments, LORA_PATHS, entries)


WRITER = ArgumentWriter(
    model_flag=option("--model-path", "--model"),
    settings_file_flag=option("--config"),
    worker_file_flag=option("--config"),
    with_settings=with_leading_flags,
    limit_flags=(BATCH, TOKENS),
    has_mapping=_has_mapping,
    write_for_dynamo=_write,
    server_command=("python3", "-m", "sglang.launch_server", "--model-path"),
    write_for_server=_write,
    name_adapter=_name_adapter,
    name_adapter_for_dynamo=_name_adapter,
)
