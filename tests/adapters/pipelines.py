"""Tiny diffusion pipelines built from configs, and images for them."""

import json

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, StableDiffusionXLPipeline
from diffusers import UNet2DConditionModel as UNet
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

UNET = {
    "_class_name": "UNet2DConditionModel",
    "_diffusers_version": "0.36.0",
    "sample_size": 8,
    "block_out_channels": [8, 16],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "attention_head_dim": 2,
    "cross_attention_dim": 12,
}
XL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 2,
    "projection_class_embeddings_input_dim": 24,
    "cross_attention_dim": 24,
    "use_linear_projection": True,
}
COLOURS = ("red", "green", "blue", "black", "white")


def write_unet_config(folder, **changes):
    (folder / "unet").mkdir(parents=True, exist_ok=True)
    (folder / "model_index.json").write_text("{}")
    (folder / "unet/config.json").write_text(json.dumps(UNET | changes))


def save_pipeline(folder, xl=False, prediction_type="epsilon"):
    torch.manual_seed(0)
    letters = [f"{letter}{end}" for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocab = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    tokenizer = CLIPTokenizer(vocab=vocab, merges=[], model_max_length=12)
    sizes = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = CLIPTextConfig(vocab_size=len(vocab), projection_dim=12, bos_token_id=0, eos_token_id=1, **sizes)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    parts = {
        "unet": UNet.from_config(UNET | (XL if xl else {})),
        "vae": AutoencoderKL(block_out_channels=[4, 4], norm_num_groups=2, **blocks),
        "text_encoder": CLIPTextModel(text),
        "tokenizer": tokenizer,
        "scheduler": DDIMScheduler(prediction_type=prediction_type, steps_offset=1, clip_sample=False),
    }
    if xl:
        pipeline = StableDiffusionXLPipeline(
            **parts, text_encoder_2=CLIPTextModelWithProjection(text), tokenizer_2=tokenizer
        )
    else:
        pipeline = StableDiffusionPipeline(
            **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
        )
    pipeline.save_pretrained(folder)


def write_images(folder):
    folder.mkdir()
    for index, colour in enumerate(COLOURS):
        Image.new("RGB", (20 + index, 30), colour).save(folder / f"{colour}.{'JPG' if index % 2 else 'png'}")
        (folder / f"{colour}.txt").write_text(f"a {colour} wall\r\n", encoding="utf-8-sig")
    return folder
