"""The two diagnostics for a setting that the plan goes without."""

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic


def cannot_honour(path: str, reason: str, hint: str = "remove it") -> Diagnostic:
    return codes.CANNOT_HONOUR.at(path, f"{path} cannot be honoured: {reason}", hint)


def without_effect(path: str, reason: str) -> Diagnostic:
    return codes.OPTION_WITHOUT_EFFECT.at(path, f"{path} changes nothing: {reason}", "it may be removed")
