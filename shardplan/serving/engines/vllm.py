"""Writes a mapping into the arguments of vLLM 0.36."""

from shardplan.compiler.serving.arguments import Arguments, as_amount, option, switch
from shardplan.compiler.serving.engines.vllm import EXPERT_BALANCING, MEMORY
from shardplan.schemas.serving import DEP, TEP, TP, ParallelMapping
from shardplan.serving.writer import PREFILL_TOKENS_PER_RANK, ArgumentWriter, Launch, has_stale_limits, is_gpu_count

TENSOR = option("--tensor-parallel-size", "-tp")
DATA = option("--data-parallel-size", "-dp", "--dp")
EXPERT = switch("--enable-expert-parallel", "-ep")
OTHER_AXES = (
    option("--pipeline-parallel-size", "-pp", "--pp"),
    option("--prefill-context-parallel-size", "-pcp"),
    option("--decode-context-parallel-size", "-dcp"),
)
# Every edit removes these. `--tp` is among them because Dynamo's worker does not accept that abbreviation.
OUTDATED = (option("--tp"), switch("--no-enable-expert-parallel"), option("--data-parallel-size-local", "-dpl"))
HYBRID_BALANCING = switch("--data-parallel-hybrid-lb", "-dph")
NEED_EXPERT_PARALLEL = (
    EXPERT_BALANCING,
    option("--eplb-config"),
    option("--num-redundant-experts"),
    switch("--enable-elastic-ep"),
)
NEED_ATTENTION_DP = (
    switch("--data-parallel-external-lb", "-dpe"),
    option("--data-parallel-rank", "-dpn"),
    option("--data-parallel-start-rank", "-dpr"),
)
BATCH = option("--max-num-seqs")
TOKENS = option("--max-num-batched-tokens")


def _longest_request(arguments: Arguments, launch: Launch) -> int:
    return as_amount(arguments.value(MEMORY.context) or "", MEMORY.units) or launch.model_context or 0


def _write_limits(arguments: Arguments, launch: Launch, previous: ParallelMapping | None) -> Arguments:
    # The token limit is per rank. Without chunked prefill, vLLM refuses one that is below the longest request.
    tokens = PREFILL_TOKENS_PER_RANK
    if arguments.has(switch("--no-enable-chunked-prefill")):
        tokens = max(tokens, _longest_request(arguments, launch))
    if launch.phase == "prefill":
        return arguments.setting(BATCH, launch.mapping.attention_dp_size).setting(TOKENS, tokens)
    found = (arguments.value(BATCH), arguments.value(TOKENS))
    stale = has_stale_limits(launch, previous, found, lambda mapping: (mapping.attention_dp_size, tokens))
    return arguments.without(BATCH, TOKENS) if stale else arguments


def _write(arguments: Arguments, launch: Launch) -> Arguments:
    mapping = launch.mapping
    edited = arguments.without(DATA, EXPERT, *OTHER_AXES, *OUTDATED).setting(TENSOR, mapping.tensor_size)
    edited = _write_limits(edited, launch, mapping_in(arguments)).updating(option("--nnodes"), launch.nodes)
    if mapping.expert_split == 1:
        edited = edited.without(*NEED_EXPERT_PARALLEL)
    if mapping.attention_dp_size == 1:
        edited = edited.without(*NEED_ATTENTION_DP)
    if isinstance(mapping, DEP):
        edited = edited.adding(DATA, mapping.devices)
    if not isinstance(mapping, TP):
        edited = edited.adding(EXPERT)
    if isinstance(mapping, DEP) and launch.nodes > 1 and edited.has(HYBRID_BALANCING):
        return edited.adding(option("--data-parallel-size-local"), launch.gpus_per_pod)
    return edited.without(HYBRID_BALANCING)


def mapping_in(arguments: Arguments) -> ParallelMapping | None:
    """The mapping that the arguments set, or None if their layout is not TP, TEP or DEP."""
    tensor = arguments.number(TENSOR, 1) or 0
    data = arguments.number(DATA, 1) or 0
    if not is_gpu_count(tensor * data) or any(arguments.number(axis, 1) != 1 for axis in OTHER_AXES):
        return None
    if arguments.has(EXPERT) and arguments.has(DATA) and tensor == 1:
        return DEP(devices=data)
    if data > 1:
        return None
    return TEP(devices=tensor) if arguments.has(EXPERT) else TP(devices=tensor)


WRITER = ArgumentWriter(
    model_flag=option("--model"),
    settings_file_flag=option("--config"),
    limit_flags=(BATCH, TOKENS),
    write_for_dynamo=_write,
    server_command=("vllm", "serve"),
    write_for_server=_write,
)
