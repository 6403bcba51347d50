"""A job's plan for a GPU, and its twin: the same job, planned for the CPU."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import pytest
from torch._dynamo.utils import counters

from shardplan.runtime.parallel.control import on_first_rank
from shardplan.runtime.quiet import quietly
from shardplan.training.device_checks import with_fallback
from shardplan.training.kernels.flash_versions import is_installed
from shardplan.verification.objectives import objective_case
from shardplan.verification.sharded_run import run_sharded
from tests.adapters import models
from tests.emulated import gpu
from tests.emulated.gpu import cards
from tests.jobs import CONFIGS, LORA, id_rows, plan_for, share_model, write_rows

SHARD, REPLICATE, TENSOR, EXPERT = {"shard": 2}, {"replicate": 2}, {"tensor": 2}, {"shard": 2, "expert": 2}
CONTEXT, PIPELINE = {"context": 2}, {"pipeline": 2}
QLORA = LORA | {"scheme": "qlora"}
RECOMPUTE = {"activation_checkpointing": True}
OFFLOAD = {"cpu_offload": True}


def _routed_to_all(model):
    """Otherwise rounding would change which experts are chosen."""
    return CONFIGS[model] | {"num_experts_per_tok": 8}


MODELS = CONFIGS | {
    **{name: _routed_to_all(name) for name in ("granitemoe", "gpt_oss")},
    # A block in the middle prefetches in both directions.
    "qwen3_moe": _routed_to_all("qwen3_moe") | {"num_hidden_layers": 3},
    "sparse_moe": CONFIGS["qwen3_moe"],
    "odd_experts": _routed_to_all("qwen3_moe") | {"moe_intermediate_size": 20},
    "wide_heads": CONFIGS["qwen3"] | {"head_dim": 320},
    "latent": models.MODELS["deepseek"] | {"num_experts_per_tok": 4},
    "steady_gpt2": CONFIGS["gpt2"] | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    # The kernel is chosen for dropout, which then drops nothing.
    "gpt2": CONFIGS["gpt2"] | {"attn_pdrop": 1e-12, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    # Its positions are absolute, so it is padded.
    "bart": {"model_type": "bart", "vocab_size": 256, "d_model": 32, "decoder_ffn_dim": 48, "decoder_layers": 2}
    | {"decoder_attention_heads": 4, "encoder_layers": 2, "dropout": 0.0, "max_position_embeddings": 64},
    "convolving": CONFIGS["tied_llama"] | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
}
# Of one gradient. The twins' kernels round at different places.
_TOLERANCES = {"fp32": 1e-4, "bf16": 0.06, "fp8": 0.2}
# A gradient that is zero but for rounding is compared with this share of the total norm.
_SMALLEST_SHARE = 0.01


@dataclass(frozen=True)
class Job:
    model: str
    parallel: dict = field(default_factory=lambda: SHARD)
    card: str = "h100"
    precision: str = "bf16"
    adapter: dict | None = None
    train: dict = field(default_factory=dict)
    sharding: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    def plan(self, folder, device=None, **sections):
        """Nothing is compiled unless the job says so, since tracing takes most of a case's time."""
        device = device or {"a100": "a100-80gb"}.get(self.card, self.card)
        train = {"compile": False} | self.train | ({"compile": False} if device == "cpu" else {})
        return plan_for(
            folder,
            self.parallel,
            cluster={"device": device, "devices_per_node": 2},
            precision=self.precision,
            adapter=self.adapter,
            train=train,
            sharding=self.sharding,
            **sections,
        )


def cases(quick, slow):
    return [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]


@contextmanager
def emulating(card, **changes):
    gpu.install()
    with cards.using(card, **changes), quietly():
        yield


@contextmanager
def on_its_card(job, folder):
    """A collective. Saves the job's model, and yields its plan."""
    with emulating(job.card):
        share_model(folder / "model", MODELS[job.model])
        yield job.plan(folder)


@contextmanager
def tracing_all(plan):
    """Fails if a frame cannot be traced. A block only logs that, and runs as it is."""
    counters.clear()
    yield
    # Where a block is split around attention, so is a wrapper of the `kernels` package that computes nothing.
    is_split = plan.forward.attention == "flex" or plan.layout.mesh.context > 1
    wrappers = int(is_split and bool(plan.layout.compiled))
    assert counters["frames"]["total"] - counters["frames"]["ok"] <= wrappers, "a frame was not compiled"


def steps_for(plan):
    """Several examples a rank, and then a step in which a rank has no labels."""
    return objective_case(plan).steps[:2]


def as_installed(plan):
    """Without FlashAttention 3 where that is missing, as after the device checks."""
    version = plan.forward.flash_version
    return with_fallback(plan, "FA2") if version and not is_installed(version) else plan


def assert_matches_twin(job, plan, folder):
    """A collective. Compares the first step's gradients one by one, and each step's loss."""
    found = run_sharded(as_installed(plan), folder, steps_for(plan))
    expected = run_sharded(job.plan(folder, "cpu"), folder, steps_for(plan))
    tolerance, floor = _TOLERANCES[job.precision], _SMALLEST_SHARE * expected.numbers[0]["2-norm"]
    assert found.gradients[0].keys() == expected.gradients[0].keys()
    errors = {
        name: float((found.gradients[0][name] - each).norm() / max(each.norm(), floor))
        for name, each in expected.gradients[0].items()
    }
    assert not {name: error for name, error in errors.items() if not error <= tolerance}
    for ours, theirs in zip(found.numbers, expected.numbers, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=tolerance / 10)
    assert any((found.end[name] != each).any() for name, each in found.start.items())


def run_plan(job, folder, output="out", device=None, **data):
    """A collective. The job as a short run, with several micro-batches in each step."""
    on_first_rank(lambda: write_rows(folder / "train.jsonl", id_rows(24)))
    train = {
        "steps": 4,
        "batch_size": 8,
        "micro_batch_tokens": data.get("max_length", 32),
        "optimizer": {"lr": 0.01},
    } | job.train
    data = {"path": "train.jsonl", "max_length": 32} | data
    return job.but(train=train).plan(folder, device, data=data, output=output)
