"""LoRA on a UNet, which is also saved as diffusers' pipelines read it."""

import json
from pathlib import Path

from shardplan.runtime.adapters.lora import LoraScheme
from shardplan.runtime.adapters.scheme import PeftForm, save_tensors

_FILE, _PREFIX = "pytorch_lora_weights.safetensors", "unet."


class SdLoraScheme(LoraScheme):
    task_type = None

    def save_beside_peft(self, form: PeftForm, folder: Path) -> None:
        assert form.config is not None
        # Without these, diffusers would take alpha to be the rank.
        settings = {_PREFIX + key: getattr(form.config, key) for key in ("r", "lora_alpha", "target_modules")}
        tensors = {_PREFIX + name: tensor for name, tensor in form.tensors.items()}
        save_tensors(tensors, folder / _FILE, lora_adapter_metadata=json.dumps(settings, default=sorted))
