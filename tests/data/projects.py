"""A tiny model's folder with a byte-level tokenizer, and its data as `preview` shows it."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from shardplan import ShardplanError, check_file, load_plan
from shardplan.checking.preview import preview_plan
from shardplan.data.token_cache import tokenize
from shardplan.data.token_files import open_data
from tests.jobs import write_config, write_rows

PLAIN = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_MARKERS = r"<\|\w+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|</?think>|</?tool_call>|<(?:start|end)_of_\w+>"


def save_byte_tokenizer(folder, template=PLAIN, tokens=None, merges=(), adds_bos=False, **special):
    """By default, each marker in the template is a special token."""
    from transformers import PreTrainedTokenizerFast

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(left + right for left, right in merges)]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges)))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    if tokens is None:
        roles = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"] if "<|{{" in (template or "") else []
        tokens = [*roles, *sorted(set(re.findall(_MARKERS, template or "")))]
    inner.add_special_tokens(["<s>", "</s>", *tokens])
    if adds_bos:
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(pieces))])
    special = {"bos_token": "<s>", "eos_token": "</s>"} | special
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **special)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


class Project:
    CONFIG = {"vocab_size": 320, "max_position_embeddings": 2**20, "bos_token_id": 256, "eos_token_id": 257}  # noqa: RUF012

    def __init__(self, folder):
        self.folder, self.model = folder, write_config(folder / "model", "llama", **self.CONFIG)
        self.init = "random"

    def with_tokenizer(self, *template, stops=("</s>",), **options):
        self.tokenizer = save_byte_tokenizer(self.model, *template, **options)
        generation = {"eos_token_id": self.tokenizer.convert_tokens_to_ids(list(stops))}
        (self.model / "generation_config.json").write_text(json.dumps(generation))
        return self

    def spec(self, rows=None, data=(), **sections):
        if rows is not None:
            write_rows(self.folder / "rows.jsonl", rows)
        spec = {
            "model": {"source": "model", "init": self.init},
            "cluster": {"device": "cpu"},
            "precision": "fp32",
            "data": {"path": "rows.jsonl", "shuffle": False, **dict(data)},
            "output": "out",
        }
        (self.folder / "job.json").write_text(json.dumps(spec | sections))
        return self.folder / "job.json"

    def preview(self, rows=None, **sections):
        return preview_plan(load_plan(self.spec(rows, **sections)), self.folder, 10**6)

    def sources(self, *by_source, **settings):
        """The keys of `data` for a file of each list of rows."""
        files = [write_rows(self.folder / f"{index}.jsonl", rows) for index, rows in enumerate(by_source)]
        return {"path": None, "sources": [{"path": file.name, **settings} for file in files]}

    def sides(self, rows=None, **sections):
        """The text of each sequence that is trained on, and of each that is evaluated on."""
        plan, folder = load_plan(self.spec(rows, **sections)), self.folder / "tokens"
        folder.mkdir(exist_ok=True)
        sides = open_data(plan, tokenize(plan, self.folder, folder), folder)
        return [[self.tokenizer.decode(side.input_ids(at)) for at in range(len(side or ()))] for side in sides]

    def texts(self, *rows, **sections):
        """Each example, with its labelled parts between « and »."""
        return self.preview(rows, **sections).texts

    def refusal(self, *rows, **sections):
        """The error that both `check` and the full pass give."""
        (found,) = (each for each in check_file(self.spec(rows, **sections)).diagnostics if each.severity == "error")
        with pytest.raises(ShardplanError) as raised:
            self.preview(rows, **sections)
        assert raised.value.diagnostics[0].message == found.message
        return f"{found.message} ({found.hint})".replace(f"{self.folder}/", "")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def result(content):
    return {"role": "tool", "content": content}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


def schema(name, *keys):
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": key} for key in keys}}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}
