"""The least that each peer needs."""

AXOLOTL = {
    "base_model": "owner/model",
    "learning_rate": 1e-4,
    "datasets": [{"path": "rows.jsonl", "type": "completion"}],
}
LLAMAFACTORY = {"model_name_or_path": "owner/model", "do_train": True, "dataset": "owner/rows", "dataset_dir": "ONLINE"}
TRL = {"model_name_or_path": "owner/model", "dataset_name": "owner/rows", "packing": False}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}


def at(spec, path):
    for key in path.split("."):
        spec = spec[int(key)] if isinstance(spec, list) else spec.get(key)
    return spec


def dataset(**keys):
    return {"datasets": [{"path": "rows.jsonl", **keys}]}
