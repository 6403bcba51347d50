"""Tiny models and jobs for the tests."""

import json
import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from shardplan import Spec, compile_spec
from shardplan.models import locks
from shardplan.models.locks import graph_of
from tests.ranks import ROOT, run

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_MOE = {**_SIZES, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
CONFIGS = {
    "llama": {**_SIZES, "model_type": "llama", "tie_word_embeddings": False, "attention_bias": True},
    "tied_llama": {**_SIZES, "model_type": "llama", "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "vocab_size": 256, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "gemma2": {**_SIZES, "model_type": "gemma2", "head_dim": 8, "query_pre_attn_scalar": 2, "sliding_window": 8},
    "mistral": {**_SIZES, "model_type": "mistral", "head_dim": 8, "sliding_window": 8},
    "qwen3": {**_SIZES, "model_type": "qwen3", "head_dim": 8},
    "qwen3_moe": {**_MOE, "model_type": "qwen3_moe", "head_dim": 8, "num_experts": 8, "moe_intermediate_size": 16},
    "granitemoe": {
        **_MOE,
        "model_type": "granitemoe",
        "num_local_experts": 8,
        "logits_scaling": 3.0,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {
        **_MOE,
        "model_type": "gpt_oss",
        "head_dim": 8,
        "num_local_experts": 8,
        "intermediate_size": 32,
        "sliding_window": 8,
    },
    "bloom": {"model_type": "bloom", "vocab_size": 256, "hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"model_type": "mamba", "vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
LORA = {"scheme": "lora", "rank": 4, "alpha": 8}


def write_config(folder, model, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps((CONFIGS[model] if isinstance(model, str) else model) | changes))
    return folder


def spec_for(parallel=None, source="model", init="pretrained", **sections):
    parallel = parallel or {}
    devices = math.prod(degree for axis, degree in parallel.items() if axis != "expert")
    cluster = {"devices_per_node": devices, "device": "cpu"}
    job = {
        "model": {"source": str(source), "init": init},
        "cluster": cluster,
        "parallel": parallel,
        "precision": "fp32",
    }
    return Spec.model_validate(job | sections)


def plan_for(folder, parallel=None, **settings):
    result = compile_spec(spec_for(parallel, **settings), folder)
    assert result.value_or(None), result.failure()
    return result.unwrap()


def save_model(folder, model, **changes):
    """Seeded, so that ranks which each save their own copy get the same one."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(write_config(folder, model, **changes)))
    with torch.no_grad():
        for parameter in built.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    built.save_pretrained(folder)
    return built.eval()


def share_model(folder, model, **changes):
    """The first rank saves it for all."""
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM

    with TemporaryDirectory() as own:
        save_model(folder if dist.get_rank() == 0 else Path(own), model, **changes)
    dist.barrier()
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def id_rows(count=12):
    return [
        {"input_ids": [(7 * row + 3 * place) % 200 + 4 for place in range(3 + row * 5 % 17)]} for row in range(count)
    ]


def untraced():
    """Models are inspected without tracing their activations, which takes longer than most tests."""
    return patch.object(locks, "graph_of", lambda *given: graph_of(*given[:4], traces=False))


def verified(model, parallel, edit=lambda plan: plan, changes=(), **sections):
    """The differences that `shardplan verify` finds, on the first rank. A collective."""
    from shardplan.verification.case import prepare_case
    from shardplan.verification.compare import compare_case

    with TemporaryDirectory() as name:
        folder = write_config(Path(name, "model"), model, **dict(changes)).parent
        spec = spec_for(parallel, **sections)
        with untraced():
            plan = plan_for(folder, parallel, **sections)
        case = prepare_case(spec, plan, folder, spec.degrees, spec.cluster, folder / "case", spec.precision)
        return compare_case(edit(case), folder / "case")


def assert_matches_one_process(model, parallel, **sections):
    found = verified(model, parallel, **sections)
    if found is not None:
        assert {"gradient", "update", "loss", "1-norm", "2-norm", "inf-norm"} == {each.quantity for each in found}
        assert all(each.error <= 1e-4 for each in found), [each for each in found if not each.ok]


def shardplan(*arguments, cwd=ROOT, timeout=240):
    return run([sys.executable, "-m", "shardplan", *arguments], timeout=timeout, cwd=cwd)
