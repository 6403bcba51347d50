"""Small templates, each with one of the habits that real ones have."""

from tests.data.projects import PLAIN

_PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def _with_calls(arguments):
    return (
        "{% for tool in tools or [] %}<|system|>{{ tool | tojson }}<|end|>{% endfor %}"
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}{{ "
        + arguments
        + " }}</tool_call>{% endfor %}"
        "<|end|>{% endfor %}" + _PROMPT
    )


def _keeps_last_thought(prompt):
    return (
        "{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>" + prompt + "{% endif %}"
    )


TEMPLATES = {
    "plain": PLAIN,
    "calls": _with_calls("c.function.arguments | tojson"),
    "calls as text": _with_calls("'' + c.function.arguments"),
    "calls printed": _with_calls("c.function.arguments"),
    "last thought": _keeps_last_thought(""),
    "opens a thought": _keeps_last_thought("<think>"),
    "thinking off": _keeps_last_thought("<think>{% if not ponder %}</think>{% endif %}"),
    "never thinks": _keeps_last_thought("<think></think>"),
    "strips thoughts": (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
    ),
    "next role stops": (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{% endfor %}" + _PROMPT
    ),
    "system moves": (
        "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
        "{{ m.content }}<|end|>{% endfor %}" + _PROMPT
    ),
    "no system": PLAIN.replace("in messages", "in messages if m.role != 'system'"),
    "parts only": PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "closes the conversation": PLAIN + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    "numbers its turns": PLAIN.replace("{{ m.content }}", "{{ loop.index }}. {{ m.content }}"),
    "no markers": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    ),
}
