"""What axolotl's keys and defaults become."""

from pathlib import Path

import pytest

from shardplan import load_plan
from shardplan.checking.preview import preview_plan
from shardplan.cli.output import with_devices
from tests.data.projects import Project, assistant, system, user
from tests.jobs import write_rows
from tests.recipes.samples import AXOLOTL, LORA, at, dataset


def test_the_defaults_are_axolotls(here):
    assert here.spec(AXOLOTL | dataset(type="chat_template"), gpus=16) == {
        "model": {"source": "owner/model"},
        "cluster": {"device": "h100-80gb", "nodes": 2, "devices_per_node": 8},
        "precision": "bf16",
        "data": {
            "path": "rows.jsonl",
            "columns": {"messages": "messages", "system": "system", "tools": "tools", "others": "ignore"},
            "max_length": 512,
            "overflow": "drop",
        },
        "train": {
            "batch_size": 16,
            "epochs": 1,
            "seed": 42,
            "optimizer": {"name": "adamw", "lr": 1e-4},
            "schedule": {"name": "cosine", "warmup_ratio": 0.03, "max_warmup_steps": 100},
            "clip": {"max_norm": 1.0},
            "checkpoint_every": "epoch",
            "keep_checkpoints": 4,
        },
        "output": "model-out",
    }


BATCH = {"micro_batch_size": 2, "gradient_accumulation_steps": 3}
DPO = {"rl": "dpo", **dataset(type="chatml.intel")}
TRANSLATIONS = [
    (BATCH, {"train.batch_size": 24}),
    (BATCH | {"sample_packing": True, "sequence_len": 100}, {"train.batch_tokens": 2400, "train.batch_size": None}),
    (BATCH | {"context_parallel_size": 2, "expert_parallel_size": 2}, {"train.batch_size": 12, "parallel": None}),
    ({"micro_batch_size": 2, "batch_size": 8}, {"train.batch_size": 8}),
    ({"pretraining_dataset": "a/b"}, {"data.overflow": "truncate", "train.batch_size": 4}),
    ({"pretraining_dataset": "a/b", "sample_packing": True}, {"data.overflow": None, "train.batch_tokens": 2048}),
    ({"retired_key": None, "x-shared": {"a": 1}}, {"train.batch_size": 4}),
    (LORA | {"loraplus_lr_ratio": 2, "peft_use_dora": True, "weight_decay": 0.1},
     {"train.optimizer.weight_decay": None, "train.optimizer.groups.0.targets": ["lora_B", "lora_magnitude_vector"]}),
    ({"max_steps": 90, "num_epochs": 3, "saves_per_epoch": 2}, {"train.steps": 90, "train.checkpoint_every": 15}),
    ({"val_set_size": 50, "evals_per_epoch": 4}, {"data.eval.rows": 50, "train.eval_every.per_epoch": 4}),
    ({"val_set_size": 0.1, "eval_steps": 5, "early_stopping_patience": 2},
     {"train.patience": 2, "train.keep_best": True}),
    ({"warmup_steps": 1, "warmup_ratio": 0.5}, {"train.schedule": {"name": "cosine", "warmup_steps": 2}}),
    ({"lr_scheduler": "constant", "warmup_steps": 9}, {"train.schedule": {"name": "constant"}}),
    ({"cosine_min_lr_ratio": 0.1}, {"train.schedule.min_lr": 1e-5}),
    ({"optimizer": "paged_adamw_8bit", "adam_beta2": 0.95}, {"train.optimizer.betas": [0.9, 0.95]}),
    ({"optimizer": "muon"}, {"train.optimizer.scaling": "spectral", "train.optimizer.nesterov": False}),
    ({"embedding_lr": 1e-6},
     {"train.optimizer.groups": [{"targets": ["embedding", "head"], "lr": 1e-6, "weight_decay": 0}]}),
    ({"bf16": False}, {"precision": "fp32"}),
    ({"bf16": "no", "learning_rate": "2e-5"}, {"precision": "fp32", "train.optimizer.lr": 2e-5}),
    ({"fp8": True}, {"precision": "fp8"}),
    (LORA, {"adapter": {"scheme": "lora", "rank": 4, "alpha": 8, "targets": ["linear-modules"]}}),
    (LORA | {"load_in_8bit": True}, {"adapter.scheme": "qlora", "adapter.bits": 8, "adapter.quantize_experts": False}),
    (LORA | {"adapter": "qlora", "load_in_4bit": True, "quantize_moe_experts": True},
     {"adapter.quantize_experts": None}),
    (LORA | {"lora_target_linear": False, "lora_target_modules": ".*q_proj"}, {"adapter.targets": ["re:.*q_proj"]}),
    (LORA | {"lora_modules_to_save": ["lm_head"]}, {"adapter.1": {"scheme": "selective", "targets": ["lm_head"]}}),
    (LORA | {"loraplus_lr_ratio": 16}, {"train.optimizer.groups": [{"targets": ["lora_B"], "lr_ratio": 16}]}),
    ({"unfrozen_parameters": ["^model.layers.1.+mlp"]}, {"adapter.targets": [r"re:(?:^model\.layers\.1.+mlp).*"]}),
    (DPO | LORA | {"lora_dropout": 0.1}, {"objective": {"name": "dpo", "beta": 0.1}, "adapter.dropout": None}),
    (DPO | {"dpo_loss_type": ["sigmoid", "sft"], "dpo_loss_weights": [1, 0.5]}, {"objective.sft_weight": 0.5}),
    (DPO | {"rl": "ipo", "trl": {"beta": 0.3}}, {"objective.beta": 0.3, "objective.length_normalized": True}),
    ({"fsdp_config": {"offload_params": True}}, {"sharding.cpu_offload": True}),
    (BATCH | {"model_config": {"output_router_logits": True}}, {"train.router_loss": {"batch_size": 8}}),
    (dataset(path="a/b", name="c", split="test[:5%]", data_files="d.json", revision="e", type="completion"),
     {"data.path": "hf://datasets/a/b/d.json@e", "data.subset": "c", "data.split": "test[:5%]"}),
    (dataset(path="json", data_files=["a.json", "b.json"], type="alpaca"), {"data.sources.1.path": "b.json"}),
    ({"tokens": ["<a>"], "special_tokens": {"eos_token": "<a>"}},
     {"tokenizer": {"eos_token": "<a>", "add_tokens": ["<a>"]}}),
    ({"chat_template": "llama3"}, {"tokenizer": None}),
    ({"chat_template": "qwen3", **dataset(type="chat_template")}, {"tokenizer": {"own_template": "<|im_start|>"}}),
]  # fmt: skip


@pytest.mark.parametrize(("keys", "expected"), TRANSLATIONS)
def test_keys_are_translated(here, keys, expected):
    spec = here.spec(AXOLOTL | keys)
    assert {path: at(spec, path) for path in expected} == expected


@pytest.mark.parametrize(
    ("keys", "place", "words"),
    [
        ({"learning_rat": 1}, "learning_rat", "did you mean learning_rate?"),
        ({"learning_rate": None}, "learning_rate", "is missing"),
        ({"micro_batch_size": "two"}, "micro_batch_size", "a whole number"),
        ({"rl": "grpo"}, "rl", "grpo is not among the objectives"),
        ({"optimizer": "lion_8bit"}, "optimizer", "lion_8bit"),
        ({"lr_scheduler": "rex"}, "lr_scheduler", "rex"),
        ({"neftune_noise_alpha": 5}, "neftune_noise_alpha", "NEFTune"),
        ({"plugins": ["axolotl.integrations.kd.KDPlugin"]}, "plugins.0", "KDPlugin"),
        ({"model_config": {"rope_theta": 1}}, "model_config.rope_theta", "config"),
        ({"load_in_4bit": True}, "load_in_4bit", "needs an adapter"),
        ({"deepspeed": "zero3.json"}, "deepspeed", "cannot read zero3.json"),
        (LORA | {"lora_r": -1}, "lora_r", "lora_r"),
        (DPO | {"rl": "simpo"}, "cpo_alpha", "supervised term"),
        ({"accelerator_config": {"split_batches": True}}, "accelerator_config", "split_batches"),
        (dataset(type="chat_template", roles_to_train=[]), "datasets.0.roles_to_train", "assistant's turns"),
        (dataset(type={"format": "Q: {instruction}"}), "datasets.0.type.format", "rows with an input"),
        (dataset(type="oasst"), "datasets.0.type", "oasst"),
        (dataset(type="chat_template", roles_to_train=["user"]), "datasets.0.roles_to_train", "assistant's turns"),
        (dataset(type="chat_template", train_on_eos="none"), "datasets.0.train_on_eos", "only turn"),
        (dataset(type={"format": "{question}"}), "datasets.0.type.format", "only {instruction}, {input}"),
    ],
)
def test_what_cannot_be_kept_is_an_error_at_its_key(here, keys, place, words):
    (error,) = here.errors(AXOLOTL | keys)
    assert error.path == place
    assert words in f"{error.message} {error.hint}"


def test_deepspeeds_own_clipping_and_schedule_count(here):
    schedule = {"type": "WarmupDecayLR", "params": {"warmup_type": "linear", "warmup_max_lr": "auto"}}
    zero = {"stage": 3, "offload_param": {"device": "cpu"}}
    here.write("ds/zero.json", {"zero_optimization": zero, "scheduler": schedule, "train_batch_size": "auto"})
    spec = here.spec(AXOLOTL | {"deepspeed": "ds/zero.json"})
    assert (spec["sharding"], spec["train"]["clip"]) == ({"cpu_offload": True}, {"max_norm": 0})
    assert spec["train"]["schedule"]["name"] == "linear"


def test_deepspeeds_values_must_be_the_recipes(here):
    optimizer = {"type": "AdamW", "params": {"lr": 0.5, "eps": 1e-8, "betas": "auto"}}
    (error,) = here.errors(AXOLOTL | {"deepspeed": {"optimizer": optimizer}})
    assert error.message == "deepspeed.optimizer.params.lr is 0.5, and the recipe has 0.0001"


@pytest.mark.parametrize(
    "keys", [{"dp_shard_size": 16}, {"context_parallel_size": 16}, {"use_ray": True, "ray_num_workers": 16}]
)
def test_a_recipe_for_other_gpus_says_so(here, keys):
    (warning,) = here.remarks(AXOLOTL | keys, "warning")
    assert warning.endswith("the recipe is for 16 GPUs, and its batch is worked out for 4")


def test_absent_data_in_a_folder_that_exists_is_not_taken_for_a_hub_dataset(here):
    Path("data").mkdir()
    assert here.spec(AXOLOTL | dataset(path="data/absent"))["data"]["path"] == "data/absent"


def test_a_saved_adapter_has_its_own_settings(here):
    here.write(
        "saved/adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["q_proj"]}
    )
    adapter = here.spec(AXOLOTL | LORA | {"lora_model_dir": "saved"})["adapter"]
    assert [adapter[key] for key in ("rank", "alpha", "targets", "init_from")] == [2, 6, ["q_proj"], "saved"]


PREAMBLE = "Below is an instruction that describes a task%s. Write a response that appropriately completes the request."
ALPACA_ROWS = [{"instruction": "a", "input": "b", "output": "c"}, {"instruction": "a", "output": "c"}]
TURNS = [system("s"), user(" a "), assistant("b")]
OWN_FORMAT = {
    "system_prompt": "{s}",
    "system_format": "{system}: ",
    "field_output": "output",
    "format": "{input}{instruction}=",
}
EXAMPLES = [
    (dataset(type="alpaca"), ALPACA_ROWS, [
        PREAMBLE % ", paired with an input that provides further context"
        + "\n\n### Instruction:\na\n\n### Input:\nb\n\n### Response:\n«c</s>»",
        PREAMBLE % "" + "\n\n### Instruction:\na\n\n### Response:\n«c</s>»",
    ]),
    (dataset(type={"format": "{instruction}|{input}|"}), [{"instruction": "", "input": "b", "output": "c"}],
     ["|b|«c</s>»"]),
    (dataset(type=OWN_FORMAT), [*ALPACA_ROWS, ALPACA_ROWS[1] | {"system": "t"}],
     ["{s}: ba=«c</s>»", "{s}: a «c</s>»", "t: a «c</s>»"]),
    (dataset(type="chat_template", drop_system_message=True), [{"messages": TURNS, "text": "no"}],
     ["<|user|> a <|end|>\n<|assistant|>«b<|end|>»"]),
    ({"chat_template": "gemma3", **dataset(type="chat_template")}, [{"messages": TURNS}],
     ["<s><start_of_turn>user\ns\n\na<end_of_turn>\n<start_of_turn>model\n«b<end_of_turn>»"]),
    ({"chat_template": "llama3", **dataset(type="chat_template")}, [{"messages": TURNS[1:]}],
     ["<s><|start_header_id|>user<|end_header_id|>\n\na<|eot_id|>"
      "<|start_header_id|>assistant<|end_header_id|>\n\n«b<|eot_id|>»"]),
    (DPO, [{"system": "", "question": "a", "chosen": "b", "rejected": "c"}],
     [f"<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n«{answer}<|im_end|></s>»" for answer in "bc"]),
]  # fmt: skip


@pytest.mark.parametrize(("keys", "rows", "texts"), EXAMPLES)
def test_rows_become_axolotls_examples(here, tmp_path, keys, rows, texts):
    markers = "<|system|> <|user|> <|assistant|> <|end|> <start_of_turn> <end_of_turn> <|eot_id|>"
    Project(tmp_path).with_tokenizer(tokens=markers.split())
    write_rows(Path("rows.jsonl"), rows)
    file = here.write("recipe.yaml", AXOLOTL | {"base_model": "model", "reinit_weights": True} | keys)
    plan = load_plan(file, with_devices(["data.shuffle=false"], 1, "cpu"))
    assert preview_plan(plan, tmp_path, 10).texts == texts
