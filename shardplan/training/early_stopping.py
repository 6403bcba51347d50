"""`train.patience`: counts the evaluations since the lowest loss, and says when they are too many."""

from shardplan.schemas.runs import Plateau, Results


def after_evaluation(before: Plateau | None, loss: float | None, eval_data: str) -> Plateau:
    """`loss` is None if it was not finite. The count starts again on other evaluation data."""
    if before is None or before.eval_data != eval_data:
        before = Plateau(eval_data=eval_data)
    if loss is not None and (before.lowest_loss is None or loss < before.lowest_loss):
        return Plateau(eval_data=eval_data, lowest_loss=loss)
    return Plateau(**before.fields_except("evaluations"), evaluations=before.evaluations + 1)


def is_out_of_patience(patience: int | None, results: Results, eval_data: str) -> bool:
    plateau = results.plateau
    return bool(patience and plateau and plateau.eval_data == eval_data and plateau.evaluations >= patience)


def describe_stop(results: Results) -> str:
    assert results.plateau is not None
    count, lowest = results.plateau.evaluations, results.plateau.lowest_loss
    aim = "been finite" if lowest is None else f"gone below {lowest:.4f}"
    evaluations = "1 evaluation" if count == 1 else f"{count} evaluations"
    return f"stopped early at step {results.step}: eval_loss has not {aim} in {evaluations}"
