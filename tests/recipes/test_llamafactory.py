"""What LLaMA-Factory's keys, defaults and dataset descriptions become."""

import pytest

from tests.recipes.samples import LLAMAFACTORY, at

DESCRIBED = {
    "plain": {"file_name": "plain.json"},
    "hub": {
        "hf_hub_url": "a/b",
        "ms_hub_url": "c/d",
        "subset": "e",
        "folder": "f",
        "columns": {"prompt": "q", "response": "a"},
    },
    "talk": {
        "file_name": "talk.json",
        "formatting": "sharegpt",
        "columns": {"messages": "log", "kto_tag": "good"},
        "tags": {"role_tag": "who", "content_tag": "content", "user_tag": "caller", "assistant_tag": "gpt"},
    },
    "pairs": {"file_name": "pairs.json", "ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}},
    "photos": {"file_name": "photos.json", "columns": {"prompt": "q", "images": "images"}},
    "scripted": {"script_url": "loader"},
}
RECIPE = LLAMAFACTORY | {"dataset_dir": None, "dataset": "plain"}
DPO = {"stage": "dpo", "dataset": "pairs"}


@pytest.fixture(autouse=True)
def _described(here):
    here.write("data/dataset_info.json", DESCRIBED)


def test_the_defaults_are_llamafactorys(here):
    assert here.spec(RECIPE, gpus=2) == {
        "model": {"source": "owner/model"},
        "cluster": {"device": "h100-80gb", "nodes": 1, "devices_per_node": 2},
        "precision": "fp32",
        "adapter": {"scheme": "lora", "rank": 8, "alpha": 16, "targets": ["linear-modules"]},
        "data": {
            "path": "data/plain.json",
            "columns": {"instruction": "instruction", "input": "input", "output": "output", "others": "ignore"},
            "max_length": 2048,
            "overflow": "truncate",
        },
        "train": {
            "batch_size": 16,
            "epochs": 3,
            "seed": 42,
            "optimizer": {"name": "adamw", "lr": 5e-5},
            "schedule": {"name": "linear"},
            "clip": {"max_norm": 1.0},
            "checkpoint_every": 500,
            "keep_checkpoints": 1_000_000,
        },
        "output": "trainer_output",
    }


TRANSLATIONS = [
    ({"dataset": "plain, hub", "max_samples": 9}, {"data.sources.1": {
        "path": "hf://datasets/a/b/f/", "subset": "e", "limit": 9,
        "columns": {"instruction": "q", "output": "a", "others": "ignore"}}}),
    ({"dataset": "talk", "stage": "kto"}, {"data.columns": {
        "messages": "log", "label": "good", "role_key": "who", "roles": {"caller": "user"}, "others": "ignore"}}),
    (DPO | {"pref_ftx": 0.5},
     {"objective": {"name": "dpo", "beta": 0.1, "sft_weight": 0.5}, "data.columns.chosen": "a"}),
    (DPO | {"pref_loss": "simpo"}, {"objective": {"name": "simpo", "beta": 0.1, "gamma": 0.5}}),
    (DPO | {"stage": "rm"}, {"objective.name": "reward"}),
    ({"stage": "pt", "dataset": "hub", "cutoff_len": 10}, {"data.columns.text": "q", "train.batch_tokens": 320}),
    ({"dataset": "plain,hub", "mix_strategy": "interleave_over", "interleave_probs": "0.7,0.3"},
     {"data.sources.1.weight": 0.3}),
    ({"eval_dataset": "hub", "dataset": "hub", "eval_strategy": "steps", "logging_steps": 7}, {"train.eval_every": 7}),
    ({"lora_rank": 32, "lora_target": "q_proj, v_proj"},
     {"adapter.alpha": 64, "adapter.targets": ["q_proj", "v_proj"]}),
    ({"quantization_bit": 4}, {"adapter.scheme": "qlora", "adapter.bits": 4}),
    ({"finetuning_type": "freeze"}, {"adapter": {"scheme": "selective", "targets": ["re:.*"], "layers": [-2, -1]}}),
    ({"finetuning_type": "freeze", "freeze_trainable_layers": -1, "freeze_trainable_modules": "mlp"},
     {"adapter.layers": [0]}),
    ({"finetuning_type": "full", "pure_bf16": True}, {"precision": "bf16", "train.optimizer.master_weights": False}),
    ({"mask_history": True, "default_system": "s"}, {"data.train_on": "last_answer", "data.system_prompt": "s"}),
    ({"template": "qwen3", "enable_thinking": False}, {"tokenizer.template_options": {"enable_thinking": False}}),
    ({"enable_thinking": None}, {"tokenizer.template_options": {"enable_thinking": False}}),
    ({"template": "qwen3_nothink"},
     {"tokenizer.own_template.1": "not:enable_thinking", "tokenizer.chat_template": "chatml"}),
    ({"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": '{"min_lr": 1e-6}'},
     {"train.schedule.min_lr": 1e-6}),
    ({"pipeline_model_parallel_size": 2}, {"train.batch_size": 16}),
]  # fmt: skip


@pytest.mark.parametrize(("keys", "expected"), TRANSLATIONS)
def test_keys_are_translated(here, keys, expected):
    spec = here.spec(RECIPE | keys)
    assert {path: at(spec, path) for path in expected} == expected


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"dataset": "plian"}, "did you mean plain?"),
        ({"dataset": "photos"}, "data/dataset_info.json: photos.columns.images cannot be kept"),
        ({"dataset": "scripted"}, "a dataset's script"),
        ({"dataset": "pairs"}, "pairs.ranking does not suit the objective sft"),
        ({"dataset_dir": "elsewhere"}, "cannot read elsewhere/dataset_info.json"),
        ({"do_train": False}, "trains nothing"),
        ({"stage": "ppo"}, "ppo is not among the stages"),
        ({"use_galore": True, "galore_rank": 8}, "GaLore"),
        ({"template": "lama3"}, "did you mean llama3?"),
        (DPO | {"adapter_name_or_path": "saved"}, "the reference would have this adapter"),
    ],
)
def test_what_cannot_be_kept_is_an_error(here, keys, words):
    (error,) = here.errors(RECIPE | keys)
    assert words in f"{error.message} {error.hint}"
    assert error.line == list(RECIPE | keys).index(error.path.split(".")[0]) + 1
