"""Matching rules to names. `*` stands for one layer number."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from shardplan.compiler.wording import either, suggest
from shardplan.schemas import codes
from shardplan.schemas.base import Rule
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.names import generalize


class Names:
    """Names indexed by pattern, so that matching a rule does not scan the whole model."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_pattern: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_pattern[generalize(name)].append(name)

    def matching(self, pattern: str) -> list[str]:
        general = generalize(pattern)
        candidates = self._by_pattern.get(general, [])
        if general == pattern:
            return candidates
        parts = pattern.split(".")
        return [
            name
            for name in candidates
            if all(wanted in ("*", part) for wanted, part in zip(parts, name.split("."), strict=True))
        ]

    def assign(self, *rule_sets: Iterable[Rule]) -> dict[str, str]:
        """The value for each matched name. A later set overrides an earlier one. Within a set, fewer wildcards win."""
        values = {}
        for rules in rule_sets:
            for rule in sorted(rules, key=lambda rule: -rule.pattern.count("*")):
                for name in self.matching(rule.pattern):
                    values[name] = rule.value
        return values

    def unmatched(self, path: str, pattern: str, what: str) -> Iterator[Diagnostic]:
        if self.matching(pattern):
            return
        general = generalize(pattern)
        with_prefix = [known for known in self._by_pattern if known.endswith(f".{general}")]
        if numbered := self._by_pattern.get(general):
            hint = f"the model has {numbered[0]} to {numbered[-1]}"
        elif with_prefix:
            hint = f"did you mean {with_prefix[0]}?"
        else:
            hint = suggest(general, self._by_pattern, "`shardplan inspect` lists the model's names")
        yield codes.RULE_UNMATCHED.at(path, f"{pattern} matches no {what}", hint)

    def check(self, section: str, rules: Iterable[Rule], values: Collection[str], what: str) -> Iterator[Diagnostic]:
        """Errors for a user's rules that match nothing or have an unknown value."""
        for rule in rules:
            path = f"{section}.{rule.pattern}"
            yield from self.unmatched(path, rule.pattern, what)
            if rule.value not in values:
                hint = suggest(rule.value, values, f"use {either(values)}")
                yield codes.UNKNOWN_STRATEGY.at(path, f"unknown strategy {rule.value}", hint)
