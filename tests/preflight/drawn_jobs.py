"""Draws whole projects from a seed: a tiny model, a tokenizer, rows and a spec, over all that a spec can say."""

import json
import random
from typing import NamedTuple

from tests.adapters.models import HEAD, IA3, MODELS, NEMO, PTUNING, QLORA, SELECTIVE, bottleneck, lora
from tests.damage import DAMAGE, DAMAGE_TO_SHARDS
from tests.data.projects import PLAIN, assistant, chat, save_byte_tokenizer, system, user
from tests.jobs import save_model, write_rows

_MODELS = ("llama", "tied_llama", "wide_llama", "gpt2", "gemma2", "phi3", "neox", "bloom", "mamba")
_MIXTURES = ("qwen3_moe", "granitemoe", "gpt_oss", "deepseek")
_ADAPTERS = (
    *[None] * 4, lora(), lora(merge=True), lora(dropout=0.1), lora(dora=True, targets=["attention"]), NEMO, QLORA,
    QLORA | {"merge": True}, IA3, IA3 | {"merge": True}, PTUNING, bottleneck(), SELECTIVE, HEAD, [lora(), HEAD],
    [lora(), {"scheme": "selective", "targets": ["embedding", "head"]}], lora(layers=[-1]),
    {"scheme": "selective", "targets": [r"re:.*\.\d+\..*weight"], "layers": [-1]},
)  # fmt: skip
_FORMS = {
    "ids": lambda first, second: {"input_ids": list(f"{first} {second}".encode())},
    "text": lambda first, second: {"text": f"{first} {second}"},
    "pairs": lambda first, second: {"prompt": first, "completion": second},
    "alpaca": lambda first, second: {"instruction": first, "input": "", "output": second},
    "chat": lambda first, second: chat(system("s"), user(first), assistant(second), user(second), assistant(first)),
}
_PAIR_FORMS = (
    lambda first, second: {"prompt": first, "chosen": second, "rejected": "no"},
    lambda first, second: {"chosen": [user(first), assistant(second)], "rejected": [user(first), assistant("no")]},
)
_OBJECTIVES = (*["sft"] * 10, "dpo", "orpo", "simpo", "kto", "reward")
_LAYOUTS = (
    {"shard": 2},
    {"replicate": 2},
    {"tensor": 2},
    {"shard": 2, "expert": 2},
    {"context": 2},
    {"pipeline": 2},
    "auto",
)


class DrawnJob(NamedTuple):
    spec: dict
    damage: str | None


class _Draws(random.Random):
    def some(self, **choices):
        """Each key, a third of the time, with one of its values."""
        return {key: self.choice(values) for key, values in choices.items() if self.random() < 1 / 3}

    def words(self):
        return " ".join(self.choices(["a", "cat", "sat", "é", "12"], k=self.randint(1, 5)))


def _data(draw, folder, is_scored, objective):
    def rows(name):
        form = _FORMS[draw.choice(["ids", "text"] if is_scored else list(_FORMS))]
        form = form if objective == "sft" else draw.choice(_PAIR_FORMS)
        made = [form(draw.words(), draw.words()) for _ in range(draw.choice([1, 2, 5, 11]))]
        return write_rows(
            folder / name, [row | ({"label": draw.randrange(3)} if is_scored else {}) for row in made]
        ).name

    sources = [{"path": rows(name), **draw.some(limit=[1, 3])} for name in ("a.jsonl", "b.jsonl")]
    data = draw.choice([sources[0], {"sources": sources}, {"sources": [each | {"weight": 2} for each in sources]}])
    evaluation = [{"fraction": 0.1}, {"fraction": 0.5}, {"rows": 2}, {"path": rows("valid.jsonl")}]
    options = draw.some(
        eval=evaluation,
        deduplicate=[True],
        system_prompt=["be brief"],
        drop_system=[True],
        train_on=["last_answer", "all", "all_but_prompts"],
        min_length=[4, 30],
        shuffle=[False],
        max_length=[8, 24, 64],
        overflow=["split", "truncate", "drop"],
    )
    return data | options


def _train(draw, has_evaluation, has_experts):
    schedules = [
        {"name": "cosine", "warmup_ratio": 0.03}, {"name": "linear", "warmup_steps": 2}, {"warmup_steps": 9},
        {"name": "wsd", "min_lr": 1e-6}, {"name": "cosine", "min_lr": 1e-6},
        {"warmup_ratio": 0.9, "max_warmup_steps": 1},
    ]  # fmt: skip
    train = draw.choice([{"steps": 1}, {"steps": 3}, {"epochs": 0.1}, {"epochs": 1.5}])
    train |= draw.choice([{}, {"batch_size": 3}, {"batch_size": 7}, {"batch_tokens": 300}])
    train |= draw.some(
        optimizer=[
            {"lr": 1e-3, "weight_decay": 0.1},
            {"name": "sgd", "lr": 0.1, "momentum": 0.9},
            {"lr": 0},
            {"name": "muon"},
            {"name": "muon", "scaling": "spectral"},
            {"name": "adamw_8bit", "master_weights": False},
        ],
        schedule=schedules,
        clip=[{"max_norm": 0}, {"norm_type": "inf"}],
        activation_checkpointing=[True, "selective"],
        activation_offload=[True],
        micro_batch_tokens=[1, 100],
        checkpoint_every=[1, 2, "epoch", {"per_epoch": 2}],
        keep_checkpoints=[1],
        background_checkpoints=[False],
        tensorboard=[True],
    )
    train |= (
        draw.some(eval_every=[1, "epoch", {"per_epoch": 3}], keep_best=[True], patience=[1]) if has_evaluation else {}
    )
    return train | (draw.some(router_loss=[{"coefficient": 0.01}]) if has_experts else {})


def draw_job(seed, folder, ranks=1):
    """Writes `folder/job.json` and all that it names."""
    draw = _Draws(seed)
    name, adapter = draw.choice(_MODELS + _MIXTURES), draw.choice(_ADAPTERS)
    config = {"vocab_size": 320, "bos_token_id": 256, "eos_token_id": 257}
    config |= {key: 256 for key in ("max_position_embeddings", "n_positions") if key in MODELS[name]}
    is_sharded = draw.random() < 0.5
    model = save_model(folder / "model", MODELS[name], **config)
    if is_sharded:
        (folder / "model" / "model.safetensors").unlink()
        model.save_pretrained(folder / "model", max_shard_size="50KB")
    save_byte_tokenizer(folder / "model", draw.choice([PLAIN, PLAIN, PLAIN, None]), adds_bos=draw.random() < 0.5)
    damages = DAMAGE | (DAMAGE_TO_SHARDS if is_sharded else {})
    damage = draw.choice(list(damages)) if draw.random() < 0.25 else None
    is_scored = "mlp_head" in str(adapter)
    objective = "sft" if is_scored else draw.choice(_OBJECTIVES)
    data = _data(draw, folder, is_scored, objective)
    spec = {
        "model": {"source": "model", **({} if damage else draw.some(init=["random"]))},
        "cluster": {"device": "cpu", "devices_per_node": ranks},
        "parallel": draw.choice(_LAYOUTS) if ranks > 1 else "auto",
        "precision": draw.choice(["fp32", "fp32", "bf16"]),
        "objective": objective,
        "adapter": adapter,
        "data": data,
        "train": _train(draw, "eval" in data, name in _MIXTURES),
        "output": "out",
        **draw.some(tokenizer=[{"chat_template": "chatml"}, {"add_tokens": [f"<{each}>" for each in range(70)]}]),
    }
    if damage:
        damages[damage](folder)
    (folder / "job.json").write_text(json.dumps(spec))
    return DrawnJob(spec, damage)
