"""What the peers' names for chat templates mean.

A name stands for a way to mark turns. Where the model's own template marks them that way, it is used.
"""

from typing import NamedTuple

from shardplan.compiler.wording import suggest
from shardplan.files.importers.recipes.section import RecipeSection

ALPACA_PREAMBLE = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
)


class NamedTemplate(NamedTuple):
    marker: str | list[str] | None
    """What the model's own template must contain. None: it is never used."""
    fallback: str | None = None
    """A `tokenizer.chat_template` for a model without such a template of its own."""
    system_prompt: str | None = None


def _template(start: str, turns: dict[str, str], generation_prompt: str) -> str:
    """`turns` has the text for each role, with @ for the content."""
    cases = "{% elif ".join(f"m.role == '{role}' %}}{text}" for role, text in turns.items())
    loop = f"{{% for m in messages %}}{{% if {cases}{{% endif %}}{{% endfor %}}".replace("@", "{{ m.content }}")
    return f"{start}{loop}{{% if add_generation_prompt %}}{generation_prompt}{{% endif %}}"


_BOS, _EOS = "{{ bos_token }}", "{{ eos_token }}"
_WITH_HEADERS = (
    "{{ bos_token }}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
# The system prompt opens the first turn of the user.
_WITH_TURNS = _template(
    _BOS,
    {
        "system": "<start_of_turn>user\n@\n\n",
        "user": "{% if loop.first or loop.previtem.role != 'system' %}<start_of_turn>user\n{% endif %}@<end_of_turn>\n",
        "assistant": "<start_of_turn>model\n@<end_of_turn>\n",
    },
    "<start_of_turn>model\n",
)
_VICUNA = _template("", {"system": "@", "user": "USER: @ ", "assistant": f"ASSISTANT:@{_EOS}"}, "ASSISTANT:")
_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_HUMAN = _template(
    "", {"system": f"System: @{_EOS}\n", "user": f"Human: @{_EOS}\n", "assistant": f"Assistant:@{_EOS}\n"}, "Assistant:"
)
_ALPACA_WITHOUT_BOS = _template(
    "",
    {"system": "@\n\n", "user": "### Instruction:\n@\n\n", "assistant": f"### Response:\n@{_EOS}\n\n"},
    "### Response:\n",
)


def _table(families: dict[str, NamedTemplate]) -> dict[str, NamedTemplate]:
    return {name: template for names, template in families.items() for name in names.split()}


_OF_BOTH = {
    "chatml": NamedTemplate(None, "chatml"),
    "llama3 llama3_2_vision mllama llava_next_llama3": NamedTemplate("<|start_header_id|>", _WITH_HEADERS),
    "gemma gemma2 gemma3 gemma3n paligemma_chat": NamedTemplate("<start_of_turn>", _WITH_TURNS),
    "gemma4 gemma4n gemma4_unified": NamedTemplate("<|turn>"),
    "llama4": NamedTemplate("<|header_start|>"),
    "falcon_h1 smollm cpm4 yi": NamedTemplate("<|im_start|>", "chatml"),
    # These write no thought, where a hybrid model's own template writes an empty one.
    "qwen qwen_25 qwen3_nothink qwen3_5_nothink qwen3_vl_nothink qwen3_omni_nothink": NamedTemplate(
        ["<|im_start|>", "not:enable_thinking"], "chatml"
    ),
    """qwen3 qwen3_5 qwen3_6 qwen2_vl qwen3_vl qwen2_audio qwen2_omni qwen3_omni nemotron_h smollm2 dbrx intern2
    intern_vl intern_s1 keye_vl lfm2 lfm2_vl mimo mimo_v2 mimo_vl minicpm_v minicpm_v_4_6 minicpm_o opencoder ernie
    sailor""": NamedTemplate("<|im_start|>"),
    "phi_4 phi4": NamedTemplate("<|im_sep|>"),
    "phi phi_3 phi_35 phi_small phi4_mini starchat": NamedTemplate("<|end|>"),
    """mistral mistral_v1 mistral_v2v3 mistral_v3_tekken mistral_v7_tekken mistral_small ministral ministral3 pixtral
    llama2 breeze""": NamedTemplate("[/INST]"),
    "cohere aya command_a command_a_rag command_a_tool_use": NamedTemplate("<|START_OF_TURN_TOKEN|>"),
    "deepseek_v2 deepseek_v3 deepseek3 deepseekr1": NamedTemplate("Assistant"),
    "deepseek ernie_nothink falcon": NamedTemplate("User: "),
    "deepseekcoder": NamedTemplate("### Instruction:"),
    "glm4 glm4_moe glm4v glm4_5v glm_ocr glm4_7 glmz1 chatglm3 olmo zephyr": NamedTemplate("<|assistant|>"),
    "exaone exaone4": NamedTemplate("[|assistant|]"),
    "granite3 granite4": NamedTemplate("<|start_of_role|>"),
    "gpt_oss gpt": NamedTemplate("<|channel|>"),
    "seed_oss seed_coder": NamedTemplate("bos"),
    "jamba": NamedTemplate("<|bom|>"),
    "kimi_vl moonlight": NamedTemplate("<|im_middle|>"),
    "bailing bailing_v2": NamedTemplate("<role>"),
    "hunyuan": NamedTemplate("<|extra_0|>"),
    "hunyuan_small hy3": NamedTemplate("hy_User"),
    "minimax1": NamedTemplate("<beginning_of_sentence>"),
    "minimax2": NamedTemplate("]~b]"),
    "openchat openchat-3.6": NamedTemplate("GPT4 Correct"),
    "solar": NamedTemplate("### User:"),
    "telechat2": NamedTemplate("<_user>"),
    "youtu": NamedTemplate("<|User|>"),
}


def _trimming(template: NamedTemplate) -> NamedTemplate:
    """axolotl's versions of these templates strip each message."""
    fallback = template.fallback and template.fallback.replace("m.content", "m.content | trim")
    return NamedTemplate(template.marker, fallback)


AXOLOTL_TEMPLATES = _table(
    {names: _trimming(template) for names, template in _OF_BOTH.items()} | {"alpaca": NamedTemplate(None, "alpaca")}
)
LLAMAFACTORY_TEMPLATES = _table(
    _OF_BOTH
    | {
        "alpaca": NamedTemplate(None, _ALPACA_WITHOUT_BOS, ALPACA_PREAMBLE.format("")),
        "vicuna": NamedTemplate(None, _VICUNA, _VICUNA_SYSTEM),
        "default": NamedTemplate(None, _HUMAN),
        "empty": NamedTemplate(None, _template("", {"system": "@", "user": "@", "assistant": f"@{_EOS}"}, "")),
    }
)


def named_template(recipe: RecipeSection, key: str, name: str, known: dict[str, NamedTemplate]) -> NamedTemplate:
    if name not in known and "tokenizer.chat_template" not in recipe.draft.overridden:
        hint = suggest(name, known, "remove it to use the model's own, or add --set tokenizer.chat_template=FILE.jinja")
        recipe.refuse(key, f"shardplan does not know the template {name[:80]}", hint)
    return known.get(name, NamedTemplate(None))


def put_template(recipe: RecipeSection, key: str, name: str, template: NamedTemplate) -> None:
    comment = f"{key}: {name}"
    recipe.put("tokenizer.own_template", key, template.marker, f"{comment} is the model's own, if that has this")
    recipe.put(
        "tokenizer.chat_template", key, template.fallback, f"{comment} otherwise" if template.marker else comment
    )
    recipe.put("data.system_prompt", key, template.system_prompt, comment)
