"""What happens to people's files. Each function damages a project: a folder with `model/` in it, and `out/` to come."""

import json
import os

import torch
from safetensors.torch import load_file, save_file

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n"


def zero_the_middle(file):
    content = bytearray(file.read_bytes())
    start = max(len(content) // 2 - 2048, 0)
    content[start : start + 4096] = bytes(min(4096, len(content)))
    file.write_bytes(content)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _largest_weights(folder):
    return max(sorted(folder.glob("model/*.safetensors")), key=lambda file: file.stat().st_size)


def edit_largest_tensor(folder, change):
    """`change` returns the new tensor, or None to leave it out."""
    file = _largest_weights(folder)
    tensors = load_file(file)
    name = max(sorted(tensors), key=lambda name: tensors[name].numel())
    tensors = {key: change(each.clone()) if key == name else each.clone() for key, each in tensors.items()}
    save_file({key: each for key, each in tensors.items() if each is not None}, file, {"format": "pt"})


def _rename_tensors(folder):
    for file in folder.glob("model/*.safetensors"):
        save_file({f"_orig_mod.{key}": each.clone() for key, each in load_file(file).items()}, file)


def _write(file, text="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


DAMAGE = {
    "truncated weights": lambda folder: os.truncate(file := _largest_weights(folder), file.stat().st_size - 9),
    "empty weights": lambda folder: _largest_weights(folder).write_text(""),
    "weights are a pointer": lambda folder: _largest_weights(folder).write_text(LFS_POINTER),
    "a tensor is missing": lambda folder: edit_largest_tensor(folder, lambda _: None),
    "a tensor is shorter": lambda folder: edit_largest_tensor(folder, lambda each: each[1:]),
    "a tensor is in 8 bits": lambda folder: edit_largest_tensor(folder, lambda each: each.to(torch.int8)),
    "tensors have other names": _rename_tensors,
    "truncated tokenizer": lambda folder: os.truncate(folder / "model" / "tokenizer.json", 100),
    "tokenizer is a pointer": lambda folder: _write(folder / "model" / "tokenizer.json", LFS_POINTER),
    "truncated generation config": lambda folder: os.truncate(folder / "model" / "generation_config.json", 9),
    "output is a file": lambda folder: _write(folder / "out"),
    "output is a broken link": lambda folder: (folder / "out").symlink_to("nowhere"),
    "output holds a model": lambda folder: _write(folder / "out" / "model" / "README.md"),
}
DAMAGE_TO_SHARDS = {
    "a shard is missing": lambda folder: _largest_weights(folder).unlink(),
    "the index is missing": lambda folder: (folder / "model" / "model.safetensors.index.json").unlink(),
    "truncated index": lambda folder: os.truncate(folder / "model" / "model.safetensors.index.json", 50),
}
