"""Helpers for tests of whole runs."""

import json
import string

from tests.jobs import id_rows, plan_for, write_config, write_rows

CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def save_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """A token for each character, and <s> before every text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *string.printable])}
    inner = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=chat_template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_project(folder, model="llama", rows=None, **changes):
    write_config(folder / "model", model, **changes)
    write_rows(folder / "train.jsonl", id_rows() if rows is None else rows)
    return folder


def run_plan(folder, parallel=None, output="out", data=(), init="random", adapter=None, **train):
    length = {} if "epochs" in train else {"steps": 4}
    size = {} if "batch_tokens" in train else {"batch_size": 5}
    train = {**size, "optimizer": {"lr": 0.01}, **length, **train}
    data = {"path": "train.jsonl", **dict(data)}
    return plan_for(folder, parallel, init=init, adapter=adapter, data=data, train=train, output=output)


def metrics_in(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def column(output, name):
    return [line.get(name) for line in metrics_in(output)]


def exported(output):
    from safetensors.torch import load_file

    return {name: tensor for file in output.glob("model/*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_run(output, other, exactly=True):
    import torch

    tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-4, "atol": 1e-5}
    assert exported(output)
    torch.testing.assert_close(exported(output), exported(other), **tolerance)
    for name in ("step", "tokens", "lr", "loss", "grad_norm"):
        torch.testing.assert_close(column(output, name), column(other, name), **tolerance)
