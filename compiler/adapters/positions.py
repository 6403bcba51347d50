"""Weight tying across blocks: the vector that tells tied weights which block they are in."""

from collections.abc import Iterator

from shardplan.compiler.adapters.initializers import ZEROS, distribution_for
from shardplan.compiler.adapters.request import Request
from shardplan.compiler.network import Weight
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.spec.adapters import PositionStrategy, Tieable


def is_concatenated(strategy: PositionStrategy | None) -> bool:
    return strategy in ("concat", "mlpconcat")


def position_vector(module: str, width: int) -> Weight:
    return Weight(f"{module}.weight", (width,), ZEROS, trainable=True)


def position_mlp(module: str, width: int, strategy: PositionStrategy | None) -> Iterator[Weight]:
    if strategy != "mlpconcat":
        return
    for part in ("first", "second"):
        yield Weight(
            f"{module}.{part}.weight", (width, width), distribution_for("kaiming", width, width), trainable=True
        )


def tying_errors(adapter: Tieable, request: Request) -> Iterator[Diagnostic]:
    if adapter.position_strategy and not adapter.weight_tying:
        message = "a position strategy tells tied weights apart, and these are not tied"
        yield request.conflict("position_strategy", message, "set weight_tying: true, or remove it")
