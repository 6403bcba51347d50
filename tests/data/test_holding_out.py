"""Which rows `data.eval` takes out of training."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardplan import ShardplanError
from shardplan.data.examples import Boundary
from shardplan.data.holding_out import held_out_masks
from shardplan.schemas.spec.data import Evaluation
from tests.commands import command


def texts(count, prefix=""):
    return [{"text": f"{prefix}{number}"} for number in range(count)]


def test_rows_are_those_that_the_same_fraction_has_always_chosen(project):
    chosen = sorted(np.random.RandomState(0).permutation(20)[:5])
    trained, held_out = project.sides(texts(20), data={"eval": {"rows": 5}}, train={"seed": 3})
    assert held_out == [f"{number}</s>" for number in chosen]
    assert trained == [f"{number}</s>" for number in range(20) if number not in chosen]
    assert project.sides(data={"eval": {"fraction": 0.25}}) == [trained, held_out]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(1, 60))
def test_sources_share_the_rows_exactly_and_each_keeps_one(sizes, rows):
    boundaries = [np.tile([Boundary.TURN, Boundary.ROW], size) for size in sizes]
    spare = np.subtract(sizes, 1)
    if rows > spare.sum():
        with pytest.raises(ShardplanError, match="none to train on"):
            held_out_masks(Evaluation(rows=rows), boundaries)
        return
    masks = held_out_masks(Evaluation(rows=rows), boundaries)
    assert all((mask[::2] == mask[1::2]).all() and not mask.all() for mask in masks)
    counts = np.array([mask[::2].sum() for mask in masks])
    assert counts.sum() == rows and (abs(counts - rows * spare / spare.sum()) < 1).all()


def test_a_row_is_a_whole_pair_or_document(project):
    pairs = [{"prompt": f"{number} ", "chosen": "y", "rejected": "n"} for number in range(2)]
    assert project.sides(pairs, objective="dpo", data={"eval": {"rows": 1}}) == [
        ["0 y</s>", "0 n</s>"],
        ["1 y</s>", "1 n</s>"],
    ]
    documents = [{"text": "abcde"}, {"text": "fghij"}]
    assert project.sides(documents, data={"eval": {"rows": 1}, "max_length": 4})[1] == ["fghi", "ij</s>"]


def test_too_many_rows_are_refused(project):
    refusal = project.refusal(*texts(3), data={"eval": {"rows": 3}})
    assert refusal == "holding out 3 of the 3 usable rows would leave none to train on (use at most 2)"
    both = project.sources(texts(2, "a"), texts(2, "b"))
    assert "none to train on in some source" in project.refusal(data=both | {"eval": {"rows": 3}})
    assert "use fraction" in project.refusal({"text": "abcdefgh"}, data={"eval": {"rows": 1}, "max_length": 4})


def test_prepare_refuses_more_rows_than_check_reads(project):
    code, said = command("prepare", project.spec(texts(120), {"eval": {"rows": 500}}))
    assert code == 1 and "500 of the 120 usable rows" in said


def test_a_source_that_is_listed_twice_could_train_on_the_others_held_out_rows(project):
    twice = {"path": None, "sources": [{"path": "rows.jsonl"}] * 2}
    with pytest.raises(ShardplanError, match="repeats some rows"):
        project.sides(texts(9), data=twice | {"eval": {"rows": 3}})
