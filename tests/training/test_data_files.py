"""Files as people save them give the clean file's rows, or a message that names the cause."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardplan import ShardplanError
from shardplan.data import json_rows, lines
from shardplan.data.forms import Ids, PlainText, Texts, form_of
from shardplan.data.rows import BadRows
from shardplan.data.sources import DataSource
from shardplan.schemas.spec.data import Columns

PAIRS = [("007", "1.50"), ("None", "NaN"), ("2024-01-02", "true"), ('say "hé", then; go', " two\nlines\u2028\t")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(pairs=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *pairs])
    return text.getvalue()


def read(file, content, **columns):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    bad = BadRows(stop_at_first=True)
    return [form_of(row) for row in DataSource("data.path", file, None, None, Columns(**columns)).rows(bad)]


FILES = {
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2) + "\n",
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS) + "\n",
    "a.csv": table(),
    "QUOTED.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "declared.csv": "sep=|\n" + table(delimiter="|"),
    "declared-and-titled.csv": "sep=;\nSales, 2024\n" + table(delimiter=";"),
    "titled.csv": 'The 5" data\n\nExported today\n' + table(delimiter=";"),
    "padded-title.csv": '"Sales, 2024",\n,\n' + table(),
    "lines.txt": JSONL,
    "list.txt": json.dumps(ROWS, indent=1),
    "a.tsv": table(delimiter="\t"),
    "index.csv": table([(index, *pair, "") for index, pair in enumerate(PAIRS)], ("", "prompt", "completion", "")),
}
SAVES = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text + "\n\n",
    "no last newline": lambda text: text.rstrip("\n"),
    "column case": lambda text: text.replace("prompt", "Prompt").replace("completion", "COMPLETION "),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", FILES)
def test_the_way_of_saving_changes_nothing(tmp_path, name, save):
    assert read(tmp_path / name, SAVES[save](FILES[name])) == [Texts(*pair) for pair in PAIRS]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n', mtime=0), [PlainText("a")]),
        ("joined.jsonl", '\ufeff{"text": "a"}\n\ufeff{"text": "b"}\n', [PlainText("a"), PlainText("b")]),
        ("spaced.csv", 'prompt, completion\na, "b, c"\n,\n', [Texts("a", "b, c")]),
        ("ids.csv", 'input_ids,labels\n"[1, 2]","[-100, 2]"\n', [Ids([1, 2], [-100, 2])]),
        ("brackets.csv", "text,labels\n[1],spam\n", [PlainText("[1]")]),
        ("titled.csv", "My data\ntext\na\n", [PlainText("a")]),
        ("long.csv", "text\n" + "a" * 200_000, [PlainText("a" * 200_000)]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_other_ordinary_files(tmp_path, name, content, expected):
    assert read(tmp_path / name, content) == expected


def test_a_conversation_in_a_table_is_one_as_in_jsonl(tmp_path):
    asked, answer = [{"role": "user", "content": "hi"}], [{"role": "assistant", "content": "ho"}]
    expected = read(tmp_path / "a.jsonl", json.dumps({"prompt": asked, "completion": answer}))
    assert read(tmp_path / "a.csv", table([map(json.dumps, (asked, answer))])) == expected
    assert read(tmp_path / "b.csv", table([("write one", json.dumps(answer))])) == [
        Texts("write one", json.dumps(answer))
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("utf16.jsonl", JSONL.encode("utf-16"), "is not UTF-8 text"),
        ("ansi.csv", "text\ncafé\n".encode("cp1252"), "is not UTF-8 text"),
        ("python.jsonl", "{'text': 'a'}\n", "line 1 is not valid JSON"),
        ("commas.jsonl", '{"text": "a"},\n{"text": "b"}\n', "line 1 is not valid JSON"),
        ("cases.jsonl", '{"text": "a", "Text": "b"}\n', "differ only in case"),
        ("deep.jsonl", '{"text": ' + "[" * 100_000, "nested too deeply"),
        ("cut.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 4 is not valid JSON"),
        ("typo.json", '[\n{"text": "a"},\n{\n"text" "b"}]', "line 4 is not valid JSON"),
        ("lists.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: more follows"),
        ("strings.json", '["a"]', "a row must be an object"),
        ("wrapped.json", '{\n"data": [{"text": "a"}]}', "has only the columns data"),
        ("comma.csv", "text\nyes\nwell, no\n", "line 3 has 2 cells, and the header has 1"),
        ("short.csv", 'prompt,completion\n"a\nb",c\nd\n', "line 4 has 1 cells"),
        ("open.csv", 'text\n"a\nb\n', "line 2 has a stray or unclosed quote"),
        ("raw.tsv", 'prompt\tcompletion\n"Hi" he said\tb\n', "line 2 has a stray or unclosed quote"),
        ("inches.tsv", 'prompt\tcompletion\na\t"Stop\nb\tc\nd\tit is 5"\n', "line 2 opens a quote"),
        ("title.csv", "My data\nquestion,answer\na,b\n", "line 1 looks like a title"),
        ("padded-title.csv", "My data,\nquestion,answer\na,b\n", "line 1 looks like a title"),
        ("two-cell-title.csv", "Sales, 2024\nprompt,completion\na,b\n", "line 1 looks like a title: line 2 names"),
        ("late.csv", "sep=;\nMy data\nprompt;completion\na;b;c\n", "line 4 has 3 cells"),
        ("headless.csv", "a,b\nc,d\n", "has only the columns a, b"),
        ("twice.csv", "text,Text\na,b\n", "names a column twice"),
        ("joined.csv", "text\na\ntext\nb\n", "line 3 repeats the header"),
        ("empty-cell.csv", "prompt,completion\na,\n", "line 2 has no completion"),
        ("fake.parquet", "text", "cannot read"),
        ("cut.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-9:] else "",
)
def test_what_cannot_be_read_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ShardplanError, match=cause):
        read(tmp_path / name, content)


@pytest.mark.parametrize("content", ['{"text": "%s"}', '[{"text": "%s"}]'])
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, content):
    for module in (lines, json_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(ShardplanError, match="past the limit"):
        read(tmp_path / "a.json", content % ("a" * 300_000))


@given(st.lists(st.text(st.characters(codec="utf-8")), max_size=6), st.sampled_from([None, 1]), st.integers(2, 40))
def test_a_json_list_is_read_the_same_in_pieces_of_any_size(tmp_path_factory, texts, indent, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_PIECE", piece)
        content = json.dumps([{"text": text, "n": 1.5e10} for text in texts], indent=indent)
        assert read(tmp_path_factory.getbasetemp() / "a.json", content) == [PlainText(text) for text in texts]
