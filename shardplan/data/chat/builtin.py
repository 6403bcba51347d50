"""The chat templates that `tokenizer.chat_template` knows by name."""

from collections.abc import Mapping
from typing import NamedTuple


class BuiltinTemplate(NamedTuple):
    text: str
    tokens: tuple[str, ...] = ()
    """Special tokens that are added to a tokenizer that lacks them."""


CHATML = BuiltinTemplate(
    "{%- for message in messages %}"
    "{{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{%- endfor %}"
    "{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}",
    tokens=("<|im_start|>", "<|im_end|>"),
)
ALPACA = BuiltinTemplate(
    "{{- bos_token }}"
    "{%- for message in messages %}"
    "{%- if message.role == 'system' %}{{- message.content + '\\n\\n' }}"
    "{%- elif message.role == 'user' %}{{- '### Instruction:\\n' + message.content + '\\n\\n' }}"
    "{%- elif message.role == 'assistant' %}{{- '### Response:\\n' + message.content + eos_token + '\\n\\n' }}"
    "{%- endif %}"
    "{%- endfor %}"
    "{%- if add_generation_prompt %}{{- '### Response:\\n' }}{%- endif %}"
)
BUILTIN_TEMPLATES: Mapping[str, BuiltinTemplate] = {"chatml": CHATML, "alpaca": ALPACA}
