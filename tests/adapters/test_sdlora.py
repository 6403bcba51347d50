"""LoRA on a diffusers UNet."""

import json
import sys

import pytest
import torch
import torch.distributed as dist
from diffusers import DDPMScheduler, UNet2DConditionModel
from safetensors.torch import load_file, save_file

from shardplan import ShardplanError, apply_plan, check_file, compile_spec
from shardplan.data.image_list import list_images
from shardplan.runtime.adapters import attach_trained
from shardplan.runtime.saving.checkpoints import load_checkpoint
from shardplan.training.loop import train
from shardplan.training.objectives.noising import Noiser, open_images
from shardplan.verification.case import prepare_case
from shardplan.verification.compare import compare_case
from tests.adapters.pipelines import UNET, XL, save_pipeline, write_images, write_unet_config
from tests.jobs import plan_for, spec_for, write_config
from tests.ranks import run

SDLORA = {"scheme": "sdlora", "rank": 2, "network_alpha": 6}
LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
RELOAD = """
import sys, torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file
saved, pipeline = load_file("expected.safetensors"), DiffusionPipeline.from_pretrained("model")
pipeline.load_lora_weights("out/model")
torch.testing.assert_close(pipeline.unet(saved["latents"], 7, saved["caption"]).sample, saved["noise"])
assert pipeline("a red wall", num_inference_steps=1).images[0].size == (16, 16)
"""


def inputs():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, 4, 8, 8, generator=generator), 7, torch.randn(1, 5, 12, generator=generator)


@pytest.mark.parametrize(("options", "scale"), [({}, 3), ({"network_alpha": 0}, 1), ({"layers": [1]}, 3)])
def test_the_formula_and_the_count(tmp_path, options, scale):
    write_unet_config(tmp_path / "model")
    plan = plan_for(tmp_path, adapter=SDLORA | options)
    ours, stock = UNet2DConditionModel.from_config(UNET), UNet2DConditionModel.from_config(UNET)
    ours.load_state_dict(stock.state_dict())
    weights = {each.name: 0.3 * torch.randn(each.shape) for each in plan.layout.parameters if each.trainable}
    attach_trained(ours, plan.adapters, weights)
    count = 0
    for name, layer in stock.named_modules():
        if name.endswith(LAYERS) and ("layers" not in options or name.startswith("mid_block")):
            layer.weight.data += (
                scale * weights[f"{name}.lora_B.default.weight"] @ weights[f"{name}.lora_A.default.weight"]
            )
            count += 2 * (layer.in_features + layer.out_features)
    assert (
        plan.summary.trainable_parameters
        == count
        == sum(each.numel() for each in ours.parameters() if each.requires_grad)
    )
    torch.testing.assert_close(ours(*inputs()).sample, stock(*inputs()).sample, rtol=1e-4, atol=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("parallel", "changes", "recompute"), [({"shard": 2}, {}, True), ({"replicate": 2}, XL, False)]
)
def test_matches_one_process(tmp_path, parallel, changes, recompute):
    folder = tmp_path / str(dist.get_rank())
    write_unet_config(folder / "model", **changes)
    sections = {"adapter": SDLORA, "train": {"activation_checkpointing": recompute}}
    spec, plan = spec_for(parallel, **sections), plan_for(folder, parallel, **sections)
    found = compare_case(prepare_case(spec, plan, folder, spec.degrees, spec.cluster, folder / "case"), folder / "case")
    assert dist.get_rank() or (found and not [each for each in found if not each.ok])


@pytest.mark.ranks(2)
def test_it_learns_and_diffusers_loads_it(tmp_path):
    if dist.get_rank() == 0:
        save_pipeline(tmp_path / "model")
        write_images(tmp_path / "photos")
    dist.barrier()
    sections = {"adapter": SDLORA, "data": {"path": "photos", "eval": {"path": "photos"}}, "output": "out"}
    settings = {"batch_size": 3, "steps": 6, "eval_every": 1, "optimizer": {"lr": 0.02}}
    plan = plan_for(tmp_path, {"shard": 2}, train=settings, **sections)
    sharded = apply_plan(plan, tmp_path)
    with sharded.evaluating():
        stock = UNet2DConditionModel.from_pretrained(tmp_path / "model/unet")
        torch.testing.assert_close(sharded.module(*inputs()).sample, stock(*inputs()).sample)
    train(plan, tmp_path)
    losses = [json.loads(line)["eval_loss"] for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] - 0.005, losses
    load_checkpoint(sharded, tmp_path / "out/checkpoints")
    with sharded.evaluating():
        latents, _, caption = inputs()
        expected = {"latents": latents, "caption": caption, "noise": sharded.module(*inputs()).sample}
    plan_for(tmp_path, {"shard": 2}, adapter=SDLORA | {"init_from": "out/model"})
    if dist.get_rank() == 0:
        assert len(load_file(tmp_path / "out/model/pytorch_lora_weights.safetensors")) == len(sharded.trainable)
        save_file(expected, tmp_path / "expected.safetensors")
        result = run([sys.executable, "-c", RELOAD], timeout=150, cwd=tmp_path, WORLD_SIZE="1")
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("xl", "prediction_type"), [(False, "epsilon"), (True, "v_prediction")])
def test_the_target_is_what_the_scheduler_predicts(tmp_path, xl, prediction_type):
    save_pipeline(tmp_path / "model", xl, prediction_type)
    image = write_images(tmp_path / "photos") / "red.png"
    noiser = Noiser(
        plan_for(tmp_path, adapter=SDLORA, data={"path": "photos", "resolution": 32}), tmp_path, torch.device("cpu")
    )
    noised, again, other = (noiser.noised(image, "red", seed) for seed in (1, 1, 2))
    assert torch.equal(noised.latents, again.latents) and not torch.equal(noised.latents, other.latents)
    assert (noised.latents.shape, set(noised.extras)) == ((4, 16, 16), {"text_embeds", "time_ids"} if xl else set())
    kept = DDPMScheduler().alphas_cumprod[noised.timestep]
    signal, noise = kept.sqrt(), (1 - kept).sqrt()
    clean = signal * noised.latents - noise * noised.target if xl else (noised.latents - noise * noised.target) / signal
    vae = noiser._pipeline.vae
    red = vae.encode(torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1).expand(1, 3, 32, 32)).latent_dist
    assert 0.9 < ((clean / vae.config.scaling_factor - red.mean) / red.std).std() < 1.1


@pytest.mark.parametrize(
    ("sections", "path"),
    [
        ({}, "adapter"),
        ({"adapter": {"scheme": "lora"}}, "adapter"),
        ({"adapter": SDLORA, "data": {"path": "a", "max_length": 8}}, "data.max_length"),
        ({"adapter": SDLORA, "data": {"path": "a", "overflow": "drop"}}, "data.overflow"),
        ({"adapter": SDLORA, "data": {"sources": [{"path": "a", "split": "test"}]}}, "data.sources.0.split"),
        ({"adapter": SDLORA, "train": {"batch_tokens": 4096}}, "train.batch_tokens"),
        ({"adapter": SDLORA, "tokenizer": {"chat_template": "chatml"}}, "tokenizer"),
        ({"adapter": SDLORA, "parallel": {"tensor": 2}}, "parallel.tensor"),
        ({"adapter": SDLORA, "source": "llama"}, "adapter.scheme"),
        ({"adapter": SDLORA, "source": "inpainting"}, "model.source"),
    ],
)
def test_errors(tmp_path, sections, path):
    write_unet_config(tmp_path / "model")
    write_unet_config(tmp_path / "inpainting", in_channels=9)
    write_config(tmp_path / "llama", "llama")
    assert [each.path for each in compile_spec(spec_for(**sections), tmp_path).failure()] == [path]


def test_folders_of_images_are_limited_joined_and_kept_from_the_evaluation(tmp_path):
    write_unet_config(tmp_path / "model")
    write_images(write_images(tmp_path / "photos") / "valid")
    write_images(tmp_path / "more")

    def sizes(evaluation):
        data = {"sources": [{"path": "photos"}, {"path": "more", "limit": 3}], "eval": evaluation}
        plan = plan_for(tmp_path, adapter=SDLORA, data=data)
        opened = open_images(plan, list_images(plan, tmp_path, tmp_path), tmp_path, noiser=None)
        return [each.source_sizes for each in opened]

    assert sizes({"path": "photos/valid"}) == [[5, 3], [5]]
    assert sizes({"fraction": 0.3}) == sizes({"rows": 4}) == [[7, 2], [3, 1]]


def test_bad_images_and_captions_are_named(tmp_path):
    write_unet_config(tmp_path / "model")
    photos, spec = write_images(tmp_path / "photos"), spec_for(adapter=SDLORA, data={"path": "photos"}, output="out")
    (tmp_path / "job.json").write_text(spec.model_dump_json(exclude_unset=True))
    (photos / "._red.png").write_text("a resource fork")
    plan = check_file(tmp_path / "job.json").unwrap()
    assert list_images(plan, tmp_path, tmp_path)[0].examples == 5
    (photos / "blue.txt").unlink()
    assert "blue.png has no caption" in check_file(tmp_path / "job.json").diagnostics[-1].message
    (photos / "metadata.csv").write_text("File_Name,Caption\nred.png,007\nblue.png,blue\n")
    assert list_images(plan, tmp_path, tmp_path)[0].examples == 2
    (photos / "red.png").write_bytes((photos / "red.png").read_bytes()[:60])
    with pytest.raises(ShardplanError, match=r"cannot read the image .*red.png"):
        list_images(plan, tmp_path, tmp_path)
