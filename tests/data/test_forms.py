"""Rows as people have them, and what becomes of long ones."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

from shardplan import check_file, load_plan
from shardplan.data import workers
from shardplan.data.examples import Example
from shardplan.data.overflow import split
from shardplan.data.token_cache import stored_record, tokenize
from shardplan.data.token_files import open_data
from shardplan.schemas.diagnostic import ShardplanError
from tests.data.projects import Project, assistant, chat, schema, user
from tests.data.templates import TEMPLATES

ALPACA = {"instruction": "Do", "input": "this", "output": "Done", "system": "S", "history": [["a", "b"]]}


def test_alpaca_rows_keep_their_input_system_and_history(project):
    assert project.texts(ALPACA, {"instruction": "Do", "input": "", "output": "Done"}) == [
        "<|system|>S<|end|>\n<|user|>a<|end|>\n<|assistant|>«b<|end|>»\n"
        "<|user|>Do\nthis<|end|>\n<|assistant|>«Done<|end|>»",
        "<|user|>Do<|end|>\n<|assistant|>«Done<|end|>»",
    ]


def test_alpaca_rows_need_no_chat_template(project):
    assert project.with_tokenizer(None).texts(ALPACA) == [
        "<s>S\n\n### Instruction:\na\n\n### Response:\n«b</s>»\n\n"
        "### Instruction:\nDo\nthis\n\n### Response:\n«Done</s>»"
    ]
    assert "chat_template: chatml" in project.refusal(chat(user("a"), assistant("b")))


def test_an_instruction_that_is_mapped_to_the_prompt_keeps_its_input(project):
    data = {"columns": {"prompt": "instruction", "completion": "output"}}
    assert project.texts({"instruction": "Do", "input": "this", "output": "!"}, data=data) == ["Do\nthis«!</s>»"]
    assert "the column system" in project.refusal(ALPACA, data=data)


def test_text_that_starts_with_bos_has_one(project):
    rows = [{"text": "<s>a</s>"}, {"prompt": "<s>a", "completion": "b"}, {"text": "a"}]
    assert project.with_tokenizer(adds_bos=True).texts(*rows) == ["<s>«a</s>»", "<s>a«b</s>»", "<s>«a</s>»"]


def test_a_mask_beside_token_ids_is_honoured(project):
    (example,) = project.preview([{"input_ids": [4, 5, 6], "completion_mask": [0, 0, 1]}]).examples
    assert example.labels == [-100, -100, 6]


@pytest.mark.parametrize(
    "extra",
    [{"images": ["a.png"]}, {"chosen": "b"}, {"label": False}, {"label": "True"}, {"weight": 0}, {"loss_mask": [1]}],
)
def test_a_column_that_changes_a_rows_meaning_is_an_error_until_it_is_ignored(project, extra):
    (column,), row = extra, {"prompt": "a", "completion": "b", **extra}
    assert f"data.ignore_columns: [{column}]" in project.refusal(row)
    assert project.texts(row, data={"ignore_columns": [column]}) == ["a«b</s>»"]


def test_empty_media_and_a_chosen_side_that_is_mapped_are_fine(project):
    assert project.texts({"text": "ab", "images": [], "label": 3}) == ["a«b</s>»"]
    row = {"prompt": "a", "chosen": "b", "rejected": "c"}
    assert project.texts(row, data={"columns": {"completion": "chosen"}}) == ["a«b</s>»"]


def test_a_tokenizer_with_no_end_token_takes_the_models_or_is_refused(project):
    assert project.with_tokenizer(eos_token=None).texts({"text": "ab"}) == ["a«b</s>»"]
    project.with_tokenizer(eos_token=None, stops=["a"])
    assert "set tokenizer.eos_token" in project.refusal({"text": "ab"})
    assert project.texts({"text": "ab"}, tokenizer={"eos_token": "<|end|>"}) == ["a«b<|end|>»"]


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    project = Project(tmp_path)
    (project.model / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert "lacks its vocabulary" in project.refusal({"text": "ab"})


@given(
    st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=60),
    st.integers(2, 20),
    st.sampled_from([None, 0]),
)
def test_splitting_predicts_every_labelled_token_once_and_in_order(tokens, max_length, bos):
    ids = [token for token, _ in tokens]
    labels = [token if is_labelled else -100 for token, is_labelled in tokens]
    pieces = list(split(Example(ids, labels), max_length, bos))
    assert all(len(each.input_ids) == len(each.labels) <= max_length for each in pieces)
    assert [token for each in pieces for token in each.input_ids[1:]] == ids[1:]
    assert [label for each in pieces for label in each.labels[1:]] == labels[1:]


def test_long_text_is_split_and_nothing_is_lost(project):
    found = project.preview([{"text": "abcdefg"}], data={"max_length": 4})
    assert found.texts == ["a«bcd»", "d«efg»", "g«</s>»"] and found.counts["split"] == 1
    assert project.with_tokenizer(adds_bos=True).texts({"text": "abcd"}, data={"max_length": 4}) == [
        "<s>«abc»",
        "<s>«d</s>»",
    ]


@pytest.mark.parametrize(
    ("overflow", "texts", "counts"),
    [
        (None, ["ab«cd»", "a«b</s>»"], {"truncated": 1, "truncated_tokens": 3}),
        ("drop", ["a«b</s>»"], {"dropped": 1, "dropped_tokens": 7}),
        ("split", ["ab«cd»", "d«ef</s>»", "a«b</s>»"], {"split": 1, "labelled_tokens": 7}),
    ],
)
def test_other_long_rows_are_counted(project, overflow, texts, counts):
    rows = [{"prompt": "ab", "completion": "cdef"}, {"prompt": "a", "completion": "b"}]
    found = project.preview(rows, data={"max_length": 4, "overflow": overflow})
    assert found.texts == texts and counts.items() <= found.counts.items()


def test_past_the_default_length_the_job_is_refused_with_the_length_that_keeps_all(project):
    rows = [{"prompt": "a", "completion": "b" * length} for length in (2100, 3000, 5)]
    found = project.refusal(*rows)
    assert "line 2 has 3,002 tokens" in found and "data.max_length: 3002" in found
    assert project.preview(rows, data={"max_length": 3002}).counts["truncated"] == 0
    assert project.preview(rows, data={"overflow": "truncate"}).counts["truncated"] == 2


def test_examples_with_no_label_are_left_out_so_that_every_step_has_one(project):
    rows = [{"prompt": "aaaaa", "completion": "b"}, chat(user("a")), {"text": "ab"}]
    found = project.preview(rows, data={"max_length": 4})
    assert found.texts == ["a«b</s>»"] and found.counts["unlabelled"] == 2
    assert "nothing to learn" in project.refusal(*rows[:2], data={"max_length": 4})


def test_the_examples_of_one_row_are_held_out_together(project, tmp_path):
    project.with_tokenizer(TEMPLATES["last thought"])
    rows = [chat(user(name), assistant("a"), user("b"), assistant("c")) for name in "ABCDEFGH"]
    plan = load_plan(project.spec(rows, {"eval": {"fraction": 0.25}}))
    (tmp_path / "tokens").mkdir()
    sides = open_data(plan, tokenize(plan, tmp_path, tmp_path / "tokens"), tmp_path / "tokens")
    trained, held_out = ({side.example(at).input_ids[1] for at in range(len(side))} for side in sides)
    assert (len(trained), len(held_out)) == (6, 2) and trained.isdisjoint(held_out)
    found = check_file(project.spec([{"text": "ab"}], {"eval": {"fraction": 0.25}})).diagnostics
    assert [each.path for each in found] == ["data.eval.fraction"]


def test_worker_processes_give_the_same_examples_and_errors_in_order(project, monkeypatch):
    rows = [chat(user(f"q{n}"), assistant(f"a{n}")) if n % 2 else {"text": f"t{n}"} for n in range(1500)]
    monkeypatch.setattr(workers, "usable_cores", lambda: 1)
    alone = project.preview(rows)
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(workers, "_SECONDS_ALONE", -1)
    assert project.preview() == alone
    rows[700], rows[701], rows[1400] = {"text": 1}, "not an object", {"other": 1}
    with pytest.raises(ShardplanError) as raised:
        project.preview(rows)
    assert [each.message.split("line ")[1].split()[0].strip(":") for each in raised.value.diagnostics] == [
        "701",
        "702",
        "1401",
    ]


def test_a_prompt_and_a_completion_of_messages_in_every_shape(project):
    question, answer = [user("q")], [assistant("a")]
    rows = [
        {"prompt": question, "completion": answer},
        {"prompt": json.dumps(question), "completion": json.dumps(answer)},
        {"prompt": "q", "completion": answer},
        {"prompt": question, "completion": "a"},
        {"prompt": "q", "completion": question + answer},
        {"prompt": question, "completion": question + answer},
    ]
    assert project.texts(*rows) == ["<|user|>q<|end|>\n<|assistant|>«a<|end|>»"] * len(rows)


def test_mapped_columns_keep_the_tools_and_are_used_once(project):
    row = {"q": [user("q")], "a": [assistant("a")], "tools": [schema("tide")]}
    project.with_tokenizer(TEMPLATES["calls"])
    assert "tide" in project.texts(row, data={"columns": {"prompt": "q", "completion": "a"}})[0]
    data = {"columns": {"prompt": "instruction", "completion": "input"}}
    assert project.texts({"instruction": "q", "input": "a"}, data=data) == ["q«a</s>»"]


def test_a_tokenizer_that_appends_its_end_token_gives_one(project):
    file = project.model / "tokenizer.json"
    inner = Tokenizer.from_file(str(file))
    inner.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 257)])
    inner.save(str(file))
    rows = [{"text": "ab"}, {"text": "ab</s>"}, {"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": ""}]
    assert project.texts(*rows) == ["a«b</s>»"] * 3 + ["a«</s>»"]
    assert project.texts(rows[0], tokenizer={"eos_token": "<|end|>"}) == ["a«b<|end|>»"]


def test_text_under_an_adapter_ends_with_the_bases_stop_too(project):
    assert project.texts({"text": "ab"}, tokenizer={"eos_token": "<|end|>"}, adapter={}) == ["a«b<|end|></s>»"]


def test_alpaca_rows_with_no_end_token_at_all_say_so(project):
    assert "set tokenizer.eos_token" in project.with_tokenizer(None, eos_token=None, stops=["a"]).refusal(ALPACA)


def test_a_large_text_file_is_one_row_whose_pieces_are_held_out_by_the_fraction(project, tmp_path):
    (tmp_path / "book.txt").write_text(("word " * 20 + "\n") * 12_000)
    counts = project.preview(data={"path": "book.txt", "max_length": 1000, "eval": {"fraction": 0.01}}).counts
    assert (counts["rows"], counts["evaluation_examples"]) == (1, 12)


def test_cached_tokens_do_not_hide_an_overlap_and_damaged_ones_are_made_again(project, tmp_path):
    rows, folder = [{"text": f"row {n}"} for n in range(20)], tmp_path / "tokens"
    folder.mkdir()
    (tokens,) = tokenize(load_plan(project.spec(rows)), tmp_path, folder)
    (folder / tokens.file_name).write_bytes(b"cut")
    tokenize(load_plan(project.spec()), tmp_path, folder)
    assert stored_record((folder / tokens.file_name).with_suffix(".json")) == tokens
    with pytest.raises(ShardplanError, match="overlap the training rows"):
        tokenize(load_plan(project.spec(data={"eval": {"split": "train[90%:]"}})), tmp_path, folder)
    sources = [{"path": "rows.jsonl"}, {"path": "rows.jsonl", "limit": 10}]
    with pytest.raises(ShardplanError, match="repeats some rows"):
        project.preview(data={"path": None, "sources": sources, "eval": {"fraction": 0.2}})


def test_a_runs_output_inside_the_data_folder_is_not_data(project, tmp_path):
    (tmp_path / "set/out/.tokens").mkdir(parents=True)
    (tmp_path / "set/out/job.json").write_text('{"job_id": "a"}')
    (tmp_path / "set/a.txt").write_text("ab")
    assert project.texts(data={"path": "set"}) == ["a«b</s>»"]
