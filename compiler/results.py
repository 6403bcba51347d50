"""How passes return their results: a value, or diagnostics. Nothing in the compiler raises."""

from collections.abc import Iterable
from typing import TypeVar, cast

from returns.result import Failure, Result, Success

from shardplan.schemas.diagnostic import Diagnostic, Diagnostics

T = TypeVar("T")
Checked = Result[T, Diagnostics]


def unless(errors: Iterable[Diagnostic], value: T) -> Checked[T]:
    """The value, unless there are errors."""
    found = tuple(errors)
    return Failure(found) if found else Success(value)


def errors_of(*results: Checked[object]) -> Diagnostics:
    """The errors of independent passes together. `bind` and `Result.do` stop at the first failure."""
    return tuple(error for result in results if isinstance(result, Failure) for error in result.failure())


def outcome(result: Checked[T]) -> Success[T] | Failure[Diagnostics]:
    """Types a result for `match`. On a bare `Result`, mypy sees captures as `Any`, and `assert_never` fails."""
    return cast("Success[T] | Failure[Diagnostics]", result)
