"""Trains each kind of adapter for a step, and has an engine load the export with the flags that `deploy` prints."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from shardplan.api import check_file
from shardplan.compiler.serving.adapters import check_adapter
from shardplan.compiler.serving.verdicts import judge
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.saved_adapter import OWN_CONFIG, PEFT_CONFIG
from shardplan.schemas.serving import parse_mapping
from shardplan.serving.command_line import command_words
from shardplan.serving.exports import ServedModel, load_served
from shardplan.serving.request import DeployRequest
from tools.engines.mappings import engine_of, needs_on, sharding_errors
from tools.engines.oracle import Oracle
from tools.engines.tally import Tally

SLOTS_TOLERANCE = 0.05
_WORDS = 512
_SIZES = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 64, "intermediate_size": 512, "vocab_size": _WORDS, "max_position_embeddings": 512}
_COMMON = {"dtype": "bfloat16", "tie_word_embeddings": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MODELS: dict[str, dict[str, object]] = {
    "llama": {"architectures": ["LlamaForCausalLM"], **_SIZES},
    "phi3": {"architectures": ["Phi3ForCausalLM"], **_SIZES, "original_max_position_embeddings": 512},
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], **_SIZES, **_EXPERTS, "num_experts": 4},
    "mixtral": {"architectures": ["MixtralForCausalLM"], **_SIZES, **_LOCAL_EXPERTS},
    "gpt_oss": {"architectures": ["GptOssForCausalLM"], **_SIZES, **_LOCAL_EXPERTS},
    "minimax_m2": {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "rotary_dim": 64,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        **_SIZES,
        **_LOCAL_EXPERTS,
    },
    "granitemoe": {"architectures": ["GraniteMoeForCausalLM"], **_SIZES, **_LOCAL_EXPERTS},
    "phimoe": {"architectures": ["PhimoeForCausalLM"], **_SIZES, **_LOCAL_EXPERTS},
    "glm4": {"architectures": ["Glm4ForCausalLM"], **_SIZES},
    "gemma3_text": {"architectures": ["Gemma3ForCausalLM"], **_SIZES, "tie_word_embeddings": True},
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        **_SIZES,
        **_EXPERTS,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "kv_lora_rank": 512,
        "q_lora_rank": 128,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "gpt2": {"architectures": ["GPT2LMHeadModel"], "n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": _WORDS},
}
_LORA = {"scheme": "lora"}
# For each kind of export: its model, and the sections of its spec.
_KINDS: dict[str, tuple[str, dict[str, object]]] = {
    "full": ("llama", {}),
    "lora": ("llama", {"adapter": _LORA}),
    "rank-24": ("llama", {"adapter": {"rank": 24, "targets": ["q_proj", "v_proj"], "layers": [1]}}),
    "rank-600": ("llama", {"adapter": {"rank": 600, "targets": ["o_proj"]}}),
    "nemo": ("llama", {"adapter": {"variant": "nemo"}}),
    "rslora": ("llama", {"adapter": {"rslora": True}}),
    "dora": ("llama", {"adapter": {"dora": True}}),
    "dora-merged": ("llama", {"adapter": {"dora": True, "merge": True}}),
    "tied": ("llama", {"adapter": {"weight_tying": True}}),
    "positions": ("llama", {"adapter": {"weight_tying": True, "position_strategy": "add"}}),
    "on-head": ("llama", {"adapter": {"targets": ["all", "lm_head"]}}),
    "qlora": ("llama", {"adapter": {"scheme": "qlora"}}),
    "ia3": ("llama", {"adapter": {"scheme": "ia3"}}),
    "ptuning": ("llama", {"adapter": {"scheme": "ptuning"}}),
    "bottleneck": ("llama", {"adapter": {"scheme": "adapter"}}),
    "selective": ("llama", {"adapter": {"scheme": "selective", "targets": ["norm"]}}),
    "lora-selective": ("llama", {"adapter": [_LORA, {"scheme": "selective", "targets": ["norm"]}]}),
    "classifier": ("llama", {"adapter": [_LORA, {"scheme": "mlp_head", "out_features": 3}]}),
    "new-tokens": ("llama", {"adapter": _LORA, "tokenizer": {"add_tokens": ["<tool>"]}}),
    "fused": ("phi3", {"adapter": _LORA}),
    "fused-named": ("phi3", {"adapter": {"targets": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]}}),
    "experts": ("qwen3_moe", {"adapter": _LORA}),
    "experts-down": ("qwen3_moe", {"adapter": {"targets": ["down_proj"]}}),
    "beside-experts": ("qwen3_moe", {"adapter": {"targets": ["attention"]}}),
    **{f"on-{model_type}": (model_type, {"adapter": _LORA}) for model_type in list(_MODELS)[3:]},
}


def _write_model(folder: Path, model_type: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **_COMMON, **_MODELS[model_type]}))
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(_WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w1", "pad_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _spec(kind: str) -> dict[str, object]:
    model_type, sections = _KINDS[kind]
    return {
        "model": {"source": f"../models/{model_type}", "init": "random"},
        "cluster": {"device": "cpu"},
        "data": {"path": "rows.jsonl"},
        "train": {"steps": 1, "batch_size": 2},
        "output": "run",
        **sections,
    }


def exported_adapters(parent: Path) -> Iterator[Path]:
    """The folder of each kind, with its spec and its run. A run is kept while its spec stays the same."""
    for kind, (model_type, _) in _KINDS.items():
        folder, text = parent / "adapters" / kind, json.dumps(_spec(kind))
        spec = folder / "spec.yaml"
        if not ((folder / "run" / "model").is_dir() and spec.read_text() == text):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            _write_model(folder.parent / "models" / model_type, model_type)
            row = {"text": "w2 w3 <tool> w4"} | ({"label": 1} if kind == "classifier" else {})
            (folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
            spec.write_text(text)
            done = subprocess.run([sys.executable, "-m", "shardplan", "run", spec], capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"{spec} did not train:\n{done.stderr}")
        yield folder


def _foreseen(oracle: Oracle, folder: Path) -> set[str]:
    """The codes that `check` has for the adapter once the spec has a `serving` section."""
    serving = {"engine": oracle.release.engine, "engine_version": oracle.release.version}
    spec = folder / "with-serving.yaml"
    spec.write_text(json.dumps(_spec(folder.name) | {"serving": serving, "output": "unused"}))
    slugs = {codes.ADAPTER_NOT_SERVED.slug, codes.ADAPTER_PARTLY_APPLIED.slug}
    return {found.code for found in check_file(spec).diagnostics} & slugs


def _as_peft_wrote_it(export: Path) -> ServedModel | None:
    if not (export / PEFT_CONFIG).is_file():
        return None
    copy = export.parents[1] / "peft"
    shutil.copytree(export, copy, ignore=shutil.ignore_patterns(OWN_CONFIG), dirs_exist_ok=True)
    return load_served(str(copy))


def _excuse(served: ServedModel) -> str | None:
    """An engine loads these, and then computes something else than was trained."""
    features = served.adapter.settings.features if served.adapter else ()
    ignored = [
        each
        for each in features
        if each in ("rslora", "bias", "base_weights", "token_rows", "scoring_head", "mixed_ranks")
    ]
    return f"it would ignore {ignored[0]}" if ignored else None


def sweep_adapter(oracle: Oracle, folder: Path, tally: Tally) -> None:
    engine, served, export = engine_of(oracle), load_served(str(folder / "run")), folder / "run" / "model"
    adapter, shape = served.adapter and served.adapter.settings, served.shape
    findings = list(check_adapter(adapter, shape, [engine], ""))
    refused, slugs = [found for found in findings if found.severity == "error"], {found.code for found in findings}
    if slugs != _foreseen(oracle, folder):
        tally.fail("CHECK DIFFERS", folder.name, "`check` of the spec and `deploy` of its export disagree")
    if adapter and (plain := _as_peft_wrote_it(export)) and plain.adapter:
        read = plain.adapter.settings
        is_same = (read.rank, set(read.features)) == (adapter.rank, set(adapter.features))
        if slugs != {found.code for found in check_adapter(read, shape, [engine], "")} or not (refused or is_same):
            tally.fail("PEFT DIFFERS", folder.name, f"{read} from peft's files, and {adapter} from shardplan's")
    base = Path(served.source.path)
    needs = replace(needs_on(engine, "h100-80gb"), adapter=adapter)
    labels = ("TP=1", "TP=2", "TP=1,PP=2", *(("TEP=2", "DEP=2") if shape.experts else ()))
    for mapping in map(parse_mapping, labels[:1] if refused else labels):
        case, verdict = f"{folder.name} {mapping.label}", judge(shape, mapping, needs)
        request = DeployRequest(str(base), shape, mapping, "decode", needs=needs, adapter=served.adapter)
        answer = oracle.ask("build", command_words(engine, request), [base, export])
        tally.verdict(case, refused + sharding_errors(verdict), answer.refusal, _excuse(served))
        if mapping.stages == 1 and not refused and bool(answer.unapplied_layers) != bool(findings):
            tally.fail("WRONG WARNING", case, f"the engine leaves out {answer.unapplied_layers} layers")
        # Whether older releases keep slots for the embeddings depends on the class, and the estimate counts them.
        is_newest_vllm = engine.name == "vllm" and engine.version == engine.newest
        if verdict.capacity and answer.adapter_bytes and is_newest_vllm and not findings:
            tally.size("slots", case, verdict.capacity.adapter_bytes, answer.adapter_bytes, SLOTS_TOLERANCE)
