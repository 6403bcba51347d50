"""Renders a chat template as transformers does. Its own renderer imports torch, and cannot fix the date."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from shardplan.data.chat.messages import Message
from shardplan.schemas.diagnostic import in_brief

Tools = Sequence[Mapping[str, Any]] | None

DEFAULT_DATE = "2026-01-01"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0"))


class CannotRender(Exception):
    """The template raised, or would lose a part of the conversation."""

    def __init__(self, problem: str, hint: str = "change the row, or set another tokenizer.chat_template") -> None:
        super().__init__(problem)
        self.hint = hint


class _GenerationTag(Extension):
    """`{% generation %}` marks are accepted, and not needed."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Templates come from strangers, and private names would reach Python's own protocols."""

    def __setitem__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name}")
        super().__setitem__(name, value)


def _namespace(*mappings: Any, **values: object) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*mappings, **values).items():
        namespace[name] = value
    return namespace


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Templates spend most of their time on these three, which the general path would allow after slow checks.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if type(obj) is _PublicNamespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(
    raise_exception=_refuse, namespace=_namespace, dict=lambda *mappings, **values: dict(*mappings, **values)
)


@lru_cache(maxsize=8)
def _compiled(text: str) -> Template:
    return _SANDBOX.from_string(text)


def variable_names(text: str) -> set[str]:
    return {name.name for name in _SANDBOX.parse(text).find_all(nodes.Name)}


def template_variables(
    special_tokens: Sequence[tuple[str, Any]], options: Sequence[tuple[str, Any]], date: str | None
) -> dict[str, Any]:
    today = datetime.fromisoformat(date or DEFAULT_DATE)
    return {
        "strftime_now": lambda form: today.strftime(form),
        "documents": None,
        **dict(special_tokens),
        **dict(options),
    }


class Renderer:
    def __init__(self, text: str, variables: Mapping[str, Any]) -> None:
        self._text = text
        self._variables = {**_SANDBOX.globals, **variables}

    def __call__(
        self, messages: Sequence[Message], tools: Tools = None, prompts: bool = False, **options: object
    ) -> str:
        """`prompts` adds the generation prompt."""
        variables = {**self._variables, **options, "messages": messages, "tools": tools}
        variables["add_generation_prompt"] = prompts
        try:
            template = _compiled(self._text)
            # `Template.render` would copy the globals twice more.
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except Exception as error:  # a template may raise anything that its expressions can
            raise CannotRender(f"the chat template refuses it: {in_brief(error)}") from None
