"""`data.deduplicate`, as the exact examples that are left."""

import random
from unittest import mock

import pytest

from shardplan import load_plan
from shardplan.checking.data_size import epoch_size
from shardplan.data import token_cache, workers
from tests.commands import command
from tests.data.projects import PLAIN, assistant, chat, user
from tests.jobs import write_rows

ONCE = {"deduplicate": True}


def texts(letters):
    return [{"text": each} for each in letters]


def ended(letters):
    return [f"{each}</s>" for each in letters]


def test_the_first_of_each_is_kept_across_chunks_and_sources(project, monkeypatch):
    monkeypatch.setattr(workers, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(workers, "usable_cores", lambda: 1)
    draw = random.Random(0)

    def row():
        ids = draw.choices([5, 6], k=draw.randint(2, 4))
        return {"input_ids": ids, "labels": [*(draw.choice([each, -100]) for each in ids[:-1]), ids[-1]]}

    sources = project.sources(*([row() for _ in range(size)] for size in (60, 40, 50)))
    everything = [(tuple(each.input_ids), tuple(each.labels)) for each in project.preview(data=sources).examples]
    found = project.preview(data=sources | ONCE)
    assert [(tuple(each.input_ids), tuple(each.labels)) for each in found.examples] == list(dict.fromkeys(everything))
    assert found.counts["duplicates"] == 150 - len(found.examples) > 50


def test_tokens_decide_and_not_rows(project):
    rows = [{"text": "abcd", "id": 1}, {"text": "abce"}, {"prompt": "ab", "completion": "c"}, {"text": "abcd", "id": 2}]
    assert project.texts(*rows, data=ONCE | {"max_length": 3, "overflow": "truncate"}) == ["a«bc»", "ab«c»"]


def test_another_class_is_another_example(project):
    rows = [{"text": "a", "label": label} for label in (0, 1, 0)]
    found = project.preview(rows, data=ONCE, adapter={"scheme": "mlp_head", "out_features": 2})
    assert [each.score for each in found.examples] == [0, 1]


def test_a_pair_is_compared_whole(project):
    rows = [{"prompt": "Q ", "chosen": one, "rejected": other} for one, other in ("yn", "ym", "yn", "ny")]
    assert project.sides(rows, data=ONCE, objective="dpo")[0] == ended(f"Q {each}" for each in "ynymny")
    assert project.preview(data=ONCE, objective="dpo").counts["duplicates"] == 1
    # KTO takes each answer with its label as an example.
    shown = project.preview(data=ONCE, objective="kto").shown
    assert [(project.tokenizer.decode(each.example.input_ids)[2], each.side) for each in shown] == [
        ("y", "desirable"), ("n", "undesirable"), ("m", "undesirable"), ("n", "desirable"), ("y", "undesirable")
    ]  # fmt: skip


def test_a_conversation_that_loses_its_last_example_still_ends(project):
    project.with_tokenizer(PLAIN.replace("m.content", "m.content if loop.last or m.role == 'user' else '-'"))
    rows = [chat(user("Q"), assistant(first), user("R"), assistant("z")) for first in "abc"]
    found = project.preview(rows, data=ONCE, train={"batch_size": 1})
    assert (found.counts["examples"], found.counts["steps"]) == (4, 3)


@pytest.mark.parametrize("evaluation", [{"rows": 2}, {"fraction": 0.4}])
def test_no_held_out_example_is_trained_on(project, evaluation):
    overlapping = [{"path": "rows.jsonl", "limit": 4}, {"path": "rows.jsonl"}, {"path": "rows.jsonl"}]
    data = ONCE | {"path": None, "sources": overlapping, "eval": evaluation}
    trained, held_out = project.sides(texts("abaccdeeda"), data=data)
    assert len(held_out) == 2 and sorted(trained + held_out) == ended("abcde")


def test_separate_evaluation_data_stays_as_it_is(project):
    write_rows(project.folder / "valid.jsonl", texts("aab"))
    assert project.sides(texts("aa"), data=ONCE | {"eval": {"path": "valid.jsonl"}}) == [ended("a"), ended("aab")]


def test_stored_tokens_are_reused_only_after_the_same_earlier_sources(project):
    def kept(first, second, **settings):
        with mock.patch.object(token_cache, "encode_source", wraps=token_cache.encode_source) as encode:
            trained, _ = project.sides(data=project.sources(texts(first), texts(second)) | settings)
        return "".join(text[0] for text in trained), encode.call_count

    assert kept("aab", "bc") == ("aabbc", 2)
    assert kept("aab", "bc", **ONCE) == ("abc", 2)
    assert kept("aab", "bc", **ONCE) == ("abc", 0)
    assert kept("aab", "bda", **ONCE) == ("abd", 1)
    assert kept("x", "bda", **ONCE) == ("xbda", 2)


def test_the_commands_count_them_and_a_joined_source_may_lose_all(project):
    spec = project.spec(data=ONCE | project.sources(texts("aab"), texts("ba")))
    assert ["duplicates", "3,"] in [line.split()[:2] for line in command("preview", spec)[1].splitlines()]
    first, second, _ = command("prepare", spec)[1].splitlines()
    assert first.startswith("2 examples") and "1 dropped as duplicates" in first
    assert second.startswith("0 examples") and "2 dropped as duplicates" in second
    assert epoch_size(load_plan(spec), project.folder) == (2, 4, "from the prepared data")


def test_too_little_is_left(project):
    weighted = project.sources(texts("ab"), texts("ba"), weight=1)
    assert "every example of source 1 repeats" in project.refusal(data=ONCE | weighted)
    assert "none can be held out" in project.refusal(*texts("aaa"), data=ONCE | {"eval": {"fraction": 0.5}})
    assert "2 of the 2 usable rows" in project.refusal(*texts("aab"), data=ONCE | {"eval": {"rows": 2}})
