"""Writes a mapping into the arguments of SGLang 0.5.23."""

from shardplan.compiler.serving.arguments import Arguments, option, switch
from shardplan.compiler.serving.engines.sglang import ALL_TO_ALL, DENSE_TENSOR, REDUNDANT_EXPERTS
from shardplan.schemas.serving import DEP, TEP, TP, ParallelMapping
from shardplan.serving.writer import PREFILL_TOKENS_PER_RANK, ArgumentWriter, Launch, has_stale_limits, is_gpu_count

TENSOR = option("--tp-size", "--tp", "--tensor-parallel-size")
EXPERT = option("--ep-size", "--ep", "--expert-parallel-size")
# 0.5.23 prefers --attn-dp-size, which earlier releases lack. It still takes this pair, so the pair is written.
DATA = option("--dp-size", "--dp", "--data-parallel-size")
DATA_IS_ATTENTION = switch("--enable-dp-attention")
ATTENTION_DATA = option("--attn-dp-size", "--attention-data-parallel-size")
OTHER_AXES = (
    option("--pp-size", "--pp", "--pipeline-parallel-size"),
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
BATCH = option("--max-running-requests")
TOKENS = option("--chunked-prefill-size")


def _prefill_limits(mapping: ParallelMapping) -> tuple[int, int]:
    """The batch and token limits. Both are totals, which SGLang divides among the attention ranks."""
    return mapping.attention_dp_size, PREFILL_TOKENS_PER_RANK * mapping.attention_dp_size


def _write_limits(arguments: Arguments, launch: Launch, previous: ParallelMapping | None) -> Arguments:
    batch, tokens = _prefill_limits(launch.mapping)
    if launch.phase == "prefill":
        return arguments.setting(BATCH, batch).setting(TOKENS, tokens)
    if has_stale_limits(launch, previous, (arguments.value(BATCH), arguments.value(TOKENS)), _prefill_limits):
        return arguments.without(BATCH, TOKENS)
    # A rank whose share of the batch rounds to nothing cannot start.
    given = arguments.number(BATCH, batch)
    if given and given < batch:
        return arguments.setting(BATCH, batch)
    return arguments


def _write(arguments: Arguments, launch: Launch) -> Arguments:
    mapping = launch.mapping
    edited = arguments.without(EXPERT, DATA, DATA_IS_ATTENTION, ATTENTION_DATA, *OTHER_AXES)
    edited = _write_limits(edited.setting(TENSOR, mapping.devices), launch, mapping_in(arguments))
    edited = edited.updating(option("--nnodes"), launch.nodes)
    if edited.value(DENSE_TENSOR) != "1":  # the only other value that SGLang takes is the default
        edited = edited.without(DENSE_TENSOR)
    if mapping.expert_split == 1:
        edited = edited.without(*NEED_EXPERT_PARALLEL)
    if mapping.attention_dp_size == 1:
        edited = edited.without(*NEED_ATTENTION_DP)
    if not isinstance(mapping, TP):
        edited = edited.adding(EXPERT, mapping.devices)
    if isinstance(mapping, DEP):
        edited = edited.adding(DATA, mapping.devices).adding(DATA_IS_ATTENTION)
    return edited


def mapping_in(arguments: Arguments) -> ParallelMapping | None:
    """The mapping that the arguments set, or None if their layout is not TP, TEP or DEP."""
    size = arguments.number(TENSOR, 1) or 0
    if not is_gpu_count(size) or any(arguments.number(axis, 1) != 1 for axis in OTHER_AXES):
        return None
    expert, data = arguments.number(EXPERT, 1), arguments.number(DATA, 1)
    if arguments.has(ATTENTION_DATA) or arguments.has(DATA_IS_ATTENTION):
        attention_data = arguments.number(ATTENTION_DATA, data or 0)
        return DEP(devices=size) if attention_data == expert == size else None
    if data != 1:
        return None
    if arguments.has(EXPERT) and expert == size:
        return TEP(devices=size)
    return TP(devices=size) if expert == 1 else None


WRITER = ArgumentWriter(
    model_flag=option("--model-path", "--model"),
    settings_file_flag=option("--config"),
    limit_flags=(BATCH, TOKENS),
    write_for_dynamo=_write,
    server_command=("python3", "-m", "sglang.launch_server", "--model-path"),
    write_for_server=_write,
)
