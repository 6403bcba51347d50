"""The four data forms, as the tokens and labels that a run would train on."""

import datasets
import pytest

from shardplan import ShardplanError
from shardplan.data import token_cache as dataset
from shardplan.data.token_cache import tokenize
from shardplan.data.token_files import open_data
from tests.jobs import write_rows
from tests.runs import run_plan, save_tokenizer, write_project


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(contents)]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "tokens").mkdir()
    return write_project(tmp_path, max_position_embeddings=200)


def tokens_of(project, rows=None, **data):
    if rows is not None:
        write_rows(project / "train.jsonl", rows)
    return tokenize(run_plan(project, data=data), project, project / "tokens")


def examples_of(project, rows=None, which=0, **data):
    opened = open_data(run_plan(project, data=data), tokens_of(project, rows, **data), project / "tokens")[which]
    return opened.batch(range(len(opened))).fetch(range(len(opened)))


def as_text(project, rows=None, template=(), **data):
    """Each example's whole text, and the part of it that is labelled."""
    tokenizer = save_tokenizer(project / "model", *template)
    return [
        (tokenizer.decode(each.input_ids), tokenizer.decode([label for label in each.labels[1:] if label != -100]))
        for each in examples_of(project, rows, **data)
    ]


def errors_of(project, rows=None, **data):
    with pytest.raises(ShardplanError) as raised:
        tokens_of(project, rows, **data)
    return [found.message.removeprefix(f"{project}/") for found in raised.value.diagnostics]


def test_text_is_learnt_whole_and_a_prompt_is_not(project):
    rows = [{"text": "abc"}, {"prompt": "Q: ", "completion": "007"}, {"Text": "ends</s>", "id": 3}]
    assert as_text(project, rows) == [
        ("<s>abc</s>", "abc</s>"),
        ("<s>Q: 007</s>", "007</s>"),
        ("<s>ends</s>", "ends</s>"),
    ]


def test_only_assistant_turns_are_learnt(project):
    messages = [{"role": "system", "content": "ok"}, *turns("ok", "ok", "more", "no")]
    whole = "[system]ok</s>\n[user]ok</s>\n[assistant]ok</s>\n[user]more</s>\n[assistant]no</s>"
    assert as_text(project, [{"messages": messages}]) == [(whole, "ok</s>no</s>")]


def test_assistant_turns_in_a_conversational_prompt_are_context(project):
    messages = turns("a", "b", "c", "d")
    assert as_text(project, [{"prompt": messages[:3], "completion": messages[3:]}])[0][1] == "d</s>"


def test_a_template_that_writes_the_last_turn_differently(project):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}(hm){% endif %}"
        "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    found = as_text(project, [{"messages": turns("a", "b", "c", "d")}], [template])
    assert [labelled for _, labelled in found] == ["(hm)b</s>", "(hm)d</s>"]


def test_an_opening_assistant_turn_is_not_mistaken_for_the_same_words_in_its_header(project):
    assert as_text(project, [{"messages": turns("", "assistant", "a", "b")[1:]}])[0][1] == "assistant</s>b</s>"


def test_ids_need_no_tokenizer_and_lose_their_padding(project):
    rows = [{"input_ids": [4, 5]}, {"input_ids": [0, 6, 7], "labels": [-100, -100, 7], "attention_mask": [0, 1, 1]}]
    found = [(each.input_ids, each.labels) for each in examples_of(project, rows)]
    assert found == [([4, 5], [4, 5]), ([6, 7], [-100, 7])]


def test_text_without_a_tokenizer_and_messages_without_a_template_say_so(project):
    assert "no tokenizer files" in errors_of(project, [{"text": "a"}])[0]
    save_tokenizer(project / "model", chat_template=None)
    assert "no chat template" in errors_of(project, [{"messages": turns("a", "b")}])[0]


def test_mapped_columns_choose_the_form(project):
    rows = [{"Question": "1+1=", "answer": "2", "prompt": "x", "messages": "y"}]
    assert as_text(project, rows, columns={"prompt": "question", "completion": "Answer"}) == [("<s>1+1=2</s>", "2</s>")]
    assert as_text(project, rows, columns={"text": "answer"}) == [("<s>2</s>", "2</s>")]


def test_every_bad_row_is_reported_by_its_line(project):
    save_tokenizer(project / "model")
    problems = {
        '{"text": "cut off': "is not valid JSON",
        '{"text": 7}': "text must be text, not int",
        '{"prompt": "a"}': "has no completion",
        '{"question": "a"}': "has only the columns question",
        '{"input_ids": [1, 2.5]}': "input_ids must be a list of whole numbers",
        '{"input_ids": [1, 2], "labels": [1]}': "an entry for each of the 2 input_ids",
        '{"messages": [{"content": "a"}]}': "message 1 needs a role",
        '{"text": "a", "text": "b"}': "a key is repeated",
        '{"text": "\\ud83d"}': "half of a surrogate pair",
        '{"input_ids": [1, 256]}': "token 256 is outside the model's vocabulary of 256",
    }
    (project / "train.jsonl").write_text('{"text": "good"}\n\n' + "\n".join(problems))
    found = errors_of(project)
    assert len(found) == len(problems)
    for line, (message, problem) in enumerate(zip(found, problems.values(), strict=True), start=3):
        assert message.startswith(f"train.jsonl, line {line}") and problem in message


def test_many_bad_rows_are_counted(project):
    found = errors_of(project, [{"input_ids": [1, 2]}] * 1500 + [{"input_ids": [-5]}] * 1200)
    assert "line 1501" in found[0] and found[10:] == ["1,190 more rows are bad"]


def test_tokens_are_reused_until_the_rows_change(project, monkeypatch):
    first = tokens_of(project)
    with monkeypatch.context() as patch:
        patch.delattr(dataset, "encode_source")
        assert tokens_of(project) == first
    assert tokens_of(project, [{"input_ids": [4, 5]}]) != first


def test_parquet_gives_what_jsonl_does(project):
    rows = [{"messages": [{"role": "user", "content": "007", "name": "a"}, {"role": "assistant", "content": "None"}]}]
    rows[0]["messages"][1]["name"] = None
    datasets.Dataset.from_list(rows).to_parquet(project / "rows.parquet")
    (project / "rows.parquet").rename(project / "rows [1].parquet")
    assert as_text(project, path="rows [1].parquet") == as_text(project, rows)


SPLITS = {"train": ["007", "1.50"], "test": ["2024-01-02"]}


def save_splits(folder, form):
    tables = {split: datasets.Dataset.from_dict({"text": texts}) for split, texts in SPLITS.items()}
    folder.mkdir()
    if form == "saved":
        return datasets.DatasetDict(tables).save_to_disk(folder)
    return [getattr(table, f"to_{form}")(folder / f"{split}.{form}") for split, table in tables.items()]


@pytest.mark.parametrize("form", ["parquet", "json", "csv", "saved"])
def test_a_dataset_folder_and_its_splits(project, form):
    save_splits(project / "set", form)
    for which, texts in enumerate(SPLITS.values()):
        found = as_text(project, path="set", eval={"split": "test"}, which=which)
        assert [labelled for _, labelled in found] == [f"{text}</s>" for text in texts]
    assert "valid" in errors_of(project, path="set", split="valid")[0]


def test_a_hub_dataset_is_asked_for_by_name_subset_split_and_revision(project, monkeypatch):
    save_splits(project / "set", "parquet")
    load, calls = datasets.load_dataset, []

    def from_folder(name, subset, split, revision):
        calls.append((name, subset, split, revision))
        return load(str(project / "set"), split=split)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    found = as_text(project, path="hf://datasets/owner/name@v1", subset="main", split="test")
    assert found == [("<s>2024-01-02</s>", "2024-01-02</s>")] and calls == [("owner/name", "main", "test", "v1")]


@pytest.mark.parametrize(("inside", "files"), [("a/b.jsonl", {"data_files": "a/b.jsonl"}), ("a/", {"data_dir": "a"})])
def test_a_path_inside_a_hub_dataset_names_its_files_or_folder(project, monkeypatch, inside, files):
    save_splits(project / "set", "parquet")
    load, calls = datasets.load_dataset, []

    def from_folder(name, subset, split, revision, **named):
        calls.append((name, revision, named))
        return load(str(project / "set"), split=split)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    assert as_text(project, path=f"hf://datasets/owner/name/{inside}@v1", split="test")
    assert calls == [("owner/name", "v1", files)]
