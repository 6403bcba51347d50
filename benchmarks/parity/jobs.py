"""Three recipes for each peer, and their data. A step takes all the rows, so that their order does not matter."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

ROWS = 8
_BASE, _INSTRUCT = "./base", "./instruct"
_MODELS = {_BASE: "HuggingFaceTB/SmolLM2-135M", _INSTRUCT: "HuggingFaceTB/SmolLM2-135M-Instruct"}
_RUN = {"gradient_accumulation_steps": 4, "max_steps": 4, "warmup_steps": 2, "weight_decay": 0.1, "logging_steps": 1}
_AXOLOTL = _RUN | {
    "micro_batch_size": 2,
    "sequence_len": 1024,
    "bf16": False,
    "fp16": False,
    "optimizer": "adamw_torch",
}
_TRAINER = _RUN | {"per_device_train_batch_size": 2, "bf16": False, "use_cpu": True, "report_to": "none"}
_LLAMAFACTORY = _TRAINER | {
    "do_train": True,
    "dataset_dir": ".",
    "model_name_or_path": _INSTRUCT,
    "template": "smollm2",
}
_SHAREGPT = {"field_messages": "conversations", "message_property_mappings": {"role": "from", "content": "value"}}
_AXOLOTL_CHAT = _AXOLOTL | {
    "base_model": _INSTRUCT,
    "chat_template": "chatml",
    "datasets": [{"path": "sharegpt.jsonl", "type": "chat_template", **_SHAREGPT}],
    "learning_rate": 2e-5,
}
# axolotl takes the mean of its micro-batches' means, which is the mean over tokens only if there is one.
_IN_ONE_PASS = {"micro_batch_size": ROWS, "gradient_accumulation_steps": 1}

RECIPES: Mapping[str, Mapping[str, Mapping[str, object]]] = {
    "axolotl": {
        "Alpaca LoRA": _AXOLOTL
        | _IN_ONE_PASS
        | {"base_model": _BASE, "datasets": [{"path": "alpaca.jsonl", "type": "alpaca"}], "learning_rate": 2e-4}
        | {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
        | {"special_tokens": {"pad_token": "<|endoftext|>"}}
        | {f"lora_{kernel}_kernel": False for kernel in ("mlp", "qkv", "o", "embedding")},
        "chat": _AXOLOTL_CHAT | _IN_ONE_PASS,
        "chat with accumulation": _AXOLOTL_CHAT,
        "DPO": _AXOLOTL
        | {"base_model": _INSTRUCT, "rl": "dpo", "rl_beta": 0.2, "learning_rate": 1e-6}
        | {"datasets": [{"path": "pairs.jsonl", "type": "chatml.intel"}]},
    },
    "llamafactory": {
        "Alpaca LoRA": _LLAMAFACTORY | {"dataset": "alpaca", "model_name_or_path": _BASE, "template": "alpaca"},
        "chat": _LLAMAFACTORY | {"dataset": "sharegpt", "finetuning_type": "full", "learning_rate": 2e-5},
        "DPO": _LLAMAFACTORY
        | {"dataset": "pairs", "stage": "dpo", "pref_beta": 0.2, "finetuning_type": "full", "learning_rate": 1e-6},
    },
    "trl": {
        "Alpaca LoRA": _TRAINER
        | {"model_name_or_path": _BASE, "dataset_name": "completions", "packing": False}
        | {"use_peft": True, "lora_dropout": 0, "lora_target_modules": "all-linear"},
        "chat": _TRAINER | {"model_name_or_path": _INSTRUCT, "dataset_name": "messages", "packing": False},
        "DPO": _TRAINER | {"model_name_or_path": _INSTRUCT, "dataset_name": "preferences", "beta": 0.2},
    },
}
_DATASET_INFO = {
    "alpaca": {"file_name": "alpaca.jsonl"},
    "sharegpt": {"file_name": "sharegpt.jsonl", "formatting": "sharegpt"},
    "pairs": {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": {"prompt": "question", "system": "system", "chosen": "chosen", "rejected": "rejected"},
    },
}


def _rows(index: int, asked: Sequence[str], answers: Sequence[str]) -> dict[str, dict[str, object]]:
    """One row of each file. Every other has an input, a system prompt or a second turn."""
    prompt, answer, other, is_odd = asked[index], answers[index], answers[index - 1], index % 2
    instruction, _, rest = prompt.partition(" ") if is_odd else (prompt, "", "")
    turns = [("system", "Answer briefly."), ("user", asked[index - 1]), ("assistant", other)] * is_odd
    turns += [("user", prompt), ("assistant", answer)]
    sharegpt = {"system": "system", "user": "human", "assistant": "gpt"}
    return {
        "alpaca": {"instruction": instruction, "input": rest, "output": answer},
        "sharegpt": {"conversations": [{"from": sharegpt[role], "value": text} for role, text in turns]},
        "pairs": {"system": "Answer briefly." * is_odd, "question": prompt, "chosen": answer, "rejected": other},
        "completions/train": {"prompt": f"### Instruction:\n{prompt}\n\n### Response:\n", "completion": answer},
        "messages/train": {"messages": [{"role": role, "content": text} for role, text in turns]},
        "preferences/train": {"prompt": f"{prompt}\nAnswer:", "chosen": f" {answer}", "rejected": f" {other}"},
    }


def write_data(source: Path, folder: Path) -> None:
    """`source` is JSONL with a prompt and a completion."""
    given = [json.loads(line) for line in source.read_text().splitlines()[:ROWS]]
    asked, answers = ([row[column].strip() for row in given] for column in ("prompt", "completion"))
    for index in range(ROWS):
        for name, row in _rows(index, asked, answers).items():
            file = folder / f"{name}.jsonl"
            file.parent.mkdir(exist_ok=True)
            with file.open("a") as lines:
                print(json.dumps(row), file=lines)
    (folder / "dataset_info.json").write_text(json.dumps(_DATASET_INFO))


def link_models(folder: Path) -> None:
    """With fp32 in their configs, since LLaMA-Factory computes in the type that those name."""
    for name, hub_id in _MODELS.items():
        (folder / name).mkdir()
        for file in Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.safetensors"])).glob("*.*"):
            if file.name == "config.json":
                config = json.loads(file.read_text()) | {"torch_dtype": "float32"}
                (folder / name / file.name).write_text(json.dumps(config))
            else:
                (folder / name / file.name).symlink_to(file)
