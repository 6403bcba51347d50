import pytest
import torch
import torch.distributed as dist
from peft import AutoPeftModel
from transformers import AutoModelForImageTextToText, Qwen3_5Config

from shardplan import apply_plan, export_model, load_adapted
from shardplan.runtime.compat.torch import local
from tests.jobs import CONFIGS, LORA, plan_for

IDS = torch.tensor([[5, 9, 77, 130, 4, 18]])


def exported(folder, adapter):
    text = {**CONFIGS["llama"], "model_type": "qwen3_5_text", "head_dim": 32, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    if dist.get_rank() == 0:
        AutoModelForImageTextToText.from_config(Qwen3_5Config(text_config=text, vision_config=vision)).save_pretrained(
            folder / "model"
        )
    dist.barrier()
    sharded = apply_plan(plan_for(folder, {"shard": 2}, adapter=adapter), folder)
    for parameter in sharded.trainable.values():
        local(parameter).data.normal_(std=0.2)
    export_model(sharded, folder / "out", folder)
    with sharded.evaluating():
        return sharded.module(input_ids=IDS).logits


@pytest.mark.ranks(2)
def test_peft_rebuilds_the_whole_model_for_its_adapter(tmp_path):
    trained = exported(tmp_path, [LORA, {"scheme": "selective", "targets": ["embedding", "head", "norms"]}])
    torch.testing.assert_close(AutoPeftModel.from_pretrained(tmp_path / "out")(input_ids=IDS).logits, trained)


@pytest.mark.ranks(2)
def test_a_prompt_generates_with_positions_on_several_axes(tmp_path):
    trained = exported(tmp_path, {"scheme": "ptuning", "embedding_dim": 8, "bottleneck_dim": 8})
    generated = load_adapted(tmp_path / "out").generate(input_ids=IDS, max_new_tokens=2, do_sample=False)
    assert generated[0, IDS.shape[1]] == trained[0, -1].argmax()
