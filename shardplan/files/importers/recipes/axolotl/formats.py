"""axolotl's dataset types that build a prompt as plain text, as entries of `data.columns`."""

from collections.abc import Mapping, Sequence
from string import Formatter

from shardplan.files.importers.recipes.section import KeyTable, RecipeSection
from shardplan.files.importers.recipes.templates import ALPACA_PREAMBLE

Columns = dict[str, object]
_INVALID = "?"

# The system prompt's format, then the turn's with an input and without.
_ALPACA_STYLES = {
    "instruct": (
        "{}\n\n",
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": ("SYSTEM: {}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"),
    "chatml": (
        "<|im_start|>system\n{}<|im_end|>\n",
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": (
        "<|system|>\n{}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
_WITH_INPUT = ALPACA_PREAMBLE.format(", paired with an input that provides further context")

# How a turn starts, with its role, and how it ends; then what follows each turn of a prompt.
_MARKUPS = {
    "chatml": ("<|im_start|>{}\n", "<|im_end|>", "\n"),
    "llama3": ("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", ""),
}
# The columns that may hold the prompt, by the name of the dataset's layout.
_PAIR_PROMPTS = {
    "default": ("prompt", "input", "question", "instruction"),
    "icr": ("input",),
    "intel": ("question",),
    "prompt_pairs": ("prompt",),
}
_KTO_PROMPTS = {"argilla": ("instruction",), "intel": ("question",), "prompt_pairs": ("prompt",), "ultra": ("prompt",)}

_SFT_KEYS = KeyTable(
    translated="""
        system_prompt system_format field_system field_instruction field_input field_output format no_input_format"""
)
_PREFERENCE_KEYS = KeyTable(
    translated="""
        field_system field_prompt field_chosen field_rejected field_completion field_label prompt_format
        chosen_format rejected_format completion_format"""
)


def _formatted(prompts: Sequence[str], **answers: str | list[str]) -> Columns:
    unique = list(dict.fromkeys(prompts))
    return {"format": {"prompt": unique if len(unique) > 1 else unique[0], **answers}}


def _alpaca(system: str, with_input: str, without: str) -> Columns:
    prompts = (system.format(_WITH_INPUT) + with_input, system.format(ALPACA_PREAMBLE.format("")) + without)
    return _formatted(prompts, completion="{output}")


def _marked_up(markup: tuple[str, str, str], columns: Sequence[str], answers: Sequence[str]) -> Columns:
    start, end, gap = markup
    system = f"{start.format('system')}{{system}}{end}{gap}"
    turns = [f"{start.format('user')}{{{column}}}{end}{gap}{start.format('assistant')}" for column in columns]
    prompts = [prefix + turn for turn in turns for prefix in (system, "")]
    return _formatted(prompts, **{name: f"{{{name}}}{end}" for name in answers})


SFT_FORMATS = {
    "alpaca": _alpaca(*_ALPACA_STYLES["instruct"]),
    **{f"alpaca:{style}": _alpaca(*formats) for style, formats in _ALPACA_STYLES.items()},
}
PAIR_FORMATS = {
    f"{name}.{layout}": _marked_up(markup, columns, ("chosen", "rejected"))
    for name, markup in _MARKUPS.items()
    for layout, columns in _PAIR_PROMPTS.items()
}
KTO_FORMATS = {
    f"{name}.{layout}": _marked_up(markup, columns, ("completion",)) | {"label": "label"}
    for name, markup in _MARKUPS.items()
    for layout, columns in _KTO_PROMPTS.items()
}


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _column(section: RecipeSection, name: str) -> str:
    """The placeholder of the column that `field_NAME` names."""
    return f"{{{section.text(f'field_{name}') or name}}}"


def _filled(section: RecipeSection, key: str, pattern: str, values: Mapping[str, str]) -> str:
    """The recipe's pattern, with `values` in place of its placeholders."""
    try:
        pieces = Formatter().parse(pattern)
        return "".join(_escaped(text) + ("" if name is None else values[name]) for text, name, _, _ in pieces)
    except (KeyError, ValueError):
        section.invalid(key, f"may have only {', '.join(f'{{{name}}}' for name in values)} in braces")
        return _INVALID


def _pattern(section: RecipeSection, key: str, default: str, values: Mapping[str, str]) -> str:
    return _filled(section, key, section.text(key) or default, values)


def own_sft_format(section: RecipeSection) -> Columns:
    """A `type` that is a mapping. A row's system prompt comes before the recipe's."""
    written_format = section.options.get("format") or "{input}"
    instruction = {"instruction": _column(section, "instruction")}
    turns = (
        _pattern(section, "format", "{instruction} {input} ", instruction | {"input": _column(section, "input")}),
        _pattern(section, "no_input_format", "{instruction} ", instruction),
    )
    if turns[0] not in (turns[1], _INVALID) and "{input}" not in str(written_format):
        why = "axolotl takes it for the rows with an input, which it then leaves out"
        section.refuse("format", why, "put {input} in it, or give no_input_format the same text")
    system_format, default = section.text("system_format") or "{system}", section.text("system_prompt")
    systems = [
        system and _filled(section, "system_format", system_format, {"system": system})
        for system in (_column(section, "system"), _escaped(default or ""))
    ]
    columns = _formatted([system + turn for turn in turns for system in systems], completion=_column(section, "output"))
    section.finish(_SFT_KEYS)
    return columns


def own_preference_format(section: RecipeSection, is_kto: bool) -> Columns:
    prompt, pattern = _column(section, "prompt"), section.text("prompt_format") or "{prompt}"
    systems = (_column(section, "system"), "")
    prompts = [_filled(section, "prompt_format", pattern, {"prompt": prompt, "system": each}) for each in systems]
    answers = {
        name: _pattern(section, f"{name}_format", f"{{{name}}}", {name: _column(section, name)})
        for name in (("completion",) if is_kto else ("chosen", "rejected"))
    }
    columns = _formatted(prompts, **answers) | ({"label": section.text("field_label") or "label"} if is_kto else {})
    section.finish(_PREFERENCE_KEYS)
    return columns
