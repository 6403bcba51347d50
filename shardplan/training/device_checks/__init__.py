"""Tests the real devices against the plan before any weight loads, and takes the plan's fallback for what fails."""

import gc
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import assert_never

import torch
import torch.distributed as dist

from shardplan.runtime.parallel.control import from_every_rank, say
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.schemas import codes
from shardplan.schemas.base import GIB
from shardplan.schemas.diagnostic import ShardplanError, in_brief
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.device_checks import Fallback, FastKernel, Replacement
from shardplan.schemas.plan.layout import Layout
from shardplan.training.device_checks.blocks import FirstBlocks, require_compiler
from shardplan.training.device_checks.card import require_card, usable_bytes
from shardplan.training.device_checks.collectives import require_collectives
from shardplan.training.device_checks.hybrid import hybrid_problem
from shardplan.training.device_checks.kernels import attention_problem, experts_problem, fp8_problem, loss_problem
from shardplan.training.kernels.flash_versions import flash_attention, is_installed


def with_fallback(plan: Plan, instead: Replacement) -> Plan:
    layout = Layout(**plan.layout.fields_except("compiled")) if instead == "plain_blocks" else plan.layout
    return Plan(**plan.fields_except("forward", "layout"), forward=plan.forward.with_fallback(instead), layout=layout)


def _on_any_rank(find_problem: Callable[[], str | None], has_collectives: bool = False) -> str | None:
    """A collective. What went wrong on the first rank on which something did."""

    def caught() -> str | None:
        try:
            return find_problem()
        except ShardplanError:
            raise
        except Exception as error:  # a kernel or a compiler may raise anything
            problem = f"{type(error).__name__}: {in_brief(error)}"
            if has_collectives:  # other ranks may be waiting in one, and would then never hear of it
                print(f"rank {dist.get_rank()}, testing the first blocks: {problem}", file=sys.stderr, flush=True)
            return problem

    found = (f"on rank {rank}, {problem}" for rank, problem in enumerate(from_every_rank(caught)) if problem)
    return next(found, None)


def _blocks_problem(plan: Plan, plan_folder: Path, ranks: Ranks) -> str | None:
    if not plan.layout.compiled:
        return None
    if problem := _on_any_rank(lambda: require_compiler(ranks.device)):
        return problem
    if not isinstance(plan.model.family, LanguageModel):
        return None
    built: list[FirstBlocks] = []
    if obstacle := _on_any_rank(lambda: built.append(FirstBlocks(plan, plan_folder, ranks)), has_collectives=True):
        return f"they cannot be tested, since the first blocks do not run alone: {obstacle}"
    problem = _on_any_rank(built[0].compiled_problem, has_collectives=True)
    built[0].free()
    return problem


def _problem(kernel: FastKernel, plan: Plan, plan_folder: Path, ranks: Ranks) -> str | None:
    """A collective. Tests what the plan now has in that kernel's place."""
    match kernel:
        case "FA3" | "FA4" | "varlen" | "flex":
            return _on_any_rank(lambda: attention_problem(plan, ranks.device))
        case "fla":
            return _on_any_rank(lambda: hybrid_problem(plan, plan_folder, ranks.device))
        case "fused_loss":
            return _on_any_rank(lambda: loss_problem(plan, ranks.device))
        case "grouped_experts":
            return _on_any_rank(lambda: experts_problem(plan, ranks.device))
        case "compiled_blocks":
            with flash_attention(plan.forward.flash_version):
                return _blocks_problem(plan, plan_folder, ranks)
        case _:
            assert_never(kernel)


def _failed(message: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.KERNEL_FAILED.at("cluster", message, hint))


_REPAIR = "check the driver, and that torch and Triton were built for this GPU"
_INSTALL_FLA = "pip install 'shardplan[hybrid]'"


def _failure(kernel: FastKernel, plan: Plan, plan_folder: Path, ranks: Ranks) -> tuple[str, str] | None:
    """A collective. Why the kernel cannot run, and what to do about it."""
    if kernel == "fla" and not all(from_every_rank(lambda: find_spec("fla") is not None)):
        return "fla, of the `hybrid` extra, is not installed", _INSTALL_FLA
    problem = _problem(kernel, plan, plan_folder, ranks)
    return (f"{kernel} failed its test: {problem}", _REPAIR) if problem else None


def _require_room(plan: Plan, ranks: Ranks, fallback: Fallback, needed: int, failure: str, repair: str) -> None:
    usable = min(from_every_rank(lambda: usable_bytes(plan, ranks.device)))
    if fallback.extra_bytes and needed > usable:
        memory = f"{fallback.instead} would need {needed / GIB:.1f} GiB a device, which has {usable / GIB:.1f}"
        raise _failed(f"{failure}; {memory}", f"{repair}; or lower data.max_length or train.micro_batch_tokens")


def check_kernels(plan: Plan, plan_folder: Path, ranks: Ranks) -> Plan:
    """A collective. Returns the plan with the fallback of each kernel that failed on any rank."""
    version = plan.forward.flash_version
    if version and not all(from_every_rank(partial(is_installed, version))):
        say(f"{version} is not installed, so attention runs on torch's FlashAttention 2, which is slower on this GPU")
        plan = with_fallback(plan, "FA2")
    is_last_resort = plan.forward.attention == "efficient"
    if is_last_resort and (problem := _on_any_rank(partial(attention_problem, plan, ranks.device))):
        raise _failed(f"efficient attention failed its test: {problem}", _REPAIR)
    # It has no fallback, since another precision is another job.
    if plan.fp8_layers and (problem := _on_any_rank(partial(fp8_problem, plan, ranks.device))):
        raise _failed(f"fp8 failed its test: {problem}", f"{_REPAIR}; or set precision: bf16")
    needed = plan.memory.needed_bytes
    for fallback in plan.device_checks.fallbacks:
        replaced = with_fallback(plan, fallback.instead)
        if replaced == plan or not (found := _failure(fallback.kernel, plan, plan_folder, ranks)):
            continue
        failure, repair = found
        needed += fallback.extra_bytes
        _require_room(plan, ranks, fallback, needed, failure, repair)
        # FlashAttention 2 has a test and a fallback of its own.
        if fallback.instead != "FA2" and (problem := _problem(fallback.kernel, replaced, plan_folder, ranks)):
            raise _failed(f"{failure}; so did {fallback.instead}: {problem}", _REPAIR)
        say(f"warning: {failure}. Every rank uses {fallback.instead} in its place")
        plan = replaced
    return plan


def check_devices(plan: Plan, plan_folder: Path, ranks: Ranks, run_tokens: int) -> Plan:
    """A collective. Returns the plan to run."""
    if ranks.device.type == "cpu":
        return plan
    differences = from_every_rank(lambda: require_card(plan, ranks.device, ranks.rank))
    if difference := next(filter(None, differences), None):
        say(f"warning: {difference}")
    from_every_rank(lambda: require_collectives(ranks))
    if run_tokens < plan.layout.compile_from_tokens:
        plan = with_fallback(plan, "plain_blocks")
    plan = check_kernels(plan, plan_folder, ranks)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(ranks.device)
    return plan
