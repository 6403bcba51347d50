"""Joining the results of independent passes, since `bind` alone stops at the first failure."""

from collections.abc import Iterable
from typing import TypeVar

from returns.result import Failure, Result, Success

from shardplan.schemas.diagnostic import Diagnostic, Diagnostics

T = TypeVar("T")
Checked = Result[T, Diagnostics]


def unless(errors: Iterable[Diagnostic], value: T) -> Checked[T]:
    found = tuple(errors)
    return Failure(found) if found else Success(value)


def errors_of(*results: Checked[object]) -> Diagnostics:
    return tuple(error for result in results if isinstance(result, Failure) for error in result.failure())
