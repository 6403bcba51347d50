"""Which rows a source gives: slices, limits, folders and formats, and how they are kept apart from the evaluation."""

import gzip
import json
import sys

import datasets
import pyarrow as pa
import pytest
from datasets.arrow_reader import ReadInstruction
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from shardplan import ShardplanError
from shardplan.compiler.passes.data import resolve_data
from shardplan.data import plain_text, sources
from shardplan.data.rows import BadRows
from shardplan.data.slices import parse_slices
from shardplan.data.sources import sources_of
from shardplan.schemas.spec.data import Data
from tests.ranks import run

NUMBERS = [str(number) for number in range(10)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")


def write(file, texts):
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"text": text} for text in texts]
    match file.suffix:
        case ".parquet":
            parquet.write_table(pa.Table.from_pylist(rows), file, row_group_size=3)
        case ".arrow":
            feather.write_feather(pa.Table.from_pylist(rows), file, chunksize=3)
        case ".saved":
            datasets.Dataset.from_list(rows).save_to_disk(file)
        case ".csv":
            file.write_text("\n".join(["text", *texts]))
        case ".json":
            file.write_text(json.dumps(rows))
        case ".txt":
            file.write_text("\n".join(texts))
        case _:
            lines = "\n\n".join(map(json.dumps, rows)).encode()
            file.write_bytes(gzip.compress(lines) if file.suffix == ".gz" else lines)


def write_named(folder, names):
    """Each file has one row, which is its name."""
    for name in names.split():
        write(folder / "data" / name, [name])


def opened(folder, **data):
    return sources_of(resolve_data(Data(**data), "."), folder)


def rows_of(source):
    with source.blamed():
        return [dict(row.fields) for row in source.rows(BadRows(stop_at_first=True))]


def first_texts(source, count=100):
    with source.blamed():
        rows = source.first_rows(BadRows(stop_at_first=True), count)
        return rows and [row.fields["text"] for row in rows]


def texts(folder, **data):
    """Of each source. `check` must see the same rows, where it sees any."""
    found = [[row["text"] for row in rows_of(source)] for source in opened(folder, **data)]
    for source, expected in zip(opened(folder, **data), found, strict=True):
        assert first_texts(source) in (None, expected)
    return found


def error_of(folder, read=rows_of, **data):
    with pytest.raises(ShardplanError) as raised:
        list(map(read, opened(folder, **data)))
    (found,) = raised.value.diagnostics
    return found


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.parquet", "a.arrow", "a.saved"])
def test_slices_and_limits_of_every_format(tmp_path, name):
    write(tmp_path / name, NUMBERS)
    for split, limit, expected in [
        ("train", None, "0123456789"),
        ("train[:20%]", None, "01"),
        ("train[:25%]", None, "01"),
        ("train[:35%]", None, "0123"),
        ("train[4:8]", None, "4567"),
        ("train[-10%:]", None, "9"),
        ("train[-4:-1]", None, "678"),
        ("train[7:99]", None, "789"),
        ("train[8:] + train[:2]", 3, "890"),
        ("train[50%:]", 2, "56"),
        (None, 3, "012"),
    ]:
        assert texts(tmp_path, path=name, split=split, limit=limit) == [list(expected)], split


@given(
    count=st.integers(100, 5000),
    bounds=st.lists(st.none() | st.integers(-100, 100), min_size=2, max_size=2),
    form=st.sampled_from(["train[{}:{}]", "train[{}%:{}%]", "train[{}%:{}%](pct1_dropremainder)"]),
)
def test_a_slice_has_the_rows_that_datasets_gives_it(count, bounds, form):
    text = form.format(*bounds).replace("None%", "").replace("None", "")
    if "%" not in text:
        text = text.partition("(")[0]
    (expected,) = ReadInstruction.from_spec(text).to_absolute({"train": count})
    assert parse_slices(text)[0].rows_among(count) == range(expected.from_, expected.to)


def test_a_slice_of_a_folder_runs_over_its_files_and_counts_a_document_once(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_text, "BLOCK_CHARACTERS", 4)
    write(tmp_path / "data/a.csv", "012")
    write(tmp_path / "data/b.txt", ["doc", "end"])
    write(tmp_path / "data/c.parquet", "456789")
    found = opened(tmp_path, path="data", split="train[20%:50%]", eval={"split": "train[-2:]"})
    assert [[row["text"] for row in rows_of(each)] for each in found] == [["2", "doc\n", "end", "4"], ["8", "9"]]
    assert [each.is_evaluation for each in found] == [False, True]


def test_a_bad_row_keeps_its_number_and_matters_only_inside_the_slice(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "0"}\nbroken\n{"text": "2"}\n{"text": "3"}\n')
    assert texts(tmp_path, path="a.jsonl", split="train[50%:]") == [["2", "3"]]
    assert texts(tmp_path, path="a.jsonl", limit=1) == [["0"]]
    assert "line 2 is not valid JSON" in error_of(tmp_path, path="a.jsonl", split="train[1:]").message


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ("train[10]", "is not a split or a slice"),
        ("train[:120%]", "past 100%"),
        ("test[:5]", "has no split test"),
        ("train[20:]", "selects none of its 10 rows"),
    ],
)
def test_a_wrong_slice_names_the_cause(tmp_path, split, cause):
    write(tmp_path / "a.jsonl", NUMBERS)
    for read in (rows_of, first_texts):
        found = error_of(tmp_path, read, sources=[{"path": "a.jsonl"}, {"path": "a.jsonl", "split": split}])
        assert cause in found.message and found.path == "data.sources.1.path"


@pytest.mark.parametrize("name", ["a.jsonl", "a.saved"])
@pytest.mark.parametrize(
    ("split", "evaluated"),
    [(None, "train[-10%:]"), ("train[:90%]", "train[80%:]"), ("train[:6]", "train[50%:]"), ("train[:6]", "train")],
)
def test_evaluation_rows_may_not_be_training_rows(tmp_path, name, split, evaluated):
    write(tmp_path / name, NUMBERS)
    (tmp_path / "link").symlink_to(name)
    for evaluation in ({"split": evaluated}, {"path": "link", "split": evaluated}):
        for read in (rows_of, first_texts) if name == "a.jsonl" else (rows_of,):
            found = error_of(tmp_path, read, path=name, split=split, eval=evaluation)
            assert "overlap the training rows" in found.message and found.path == "data.eval.split"


def test_a_limit_keeps_the_training_rows_from_the_evaluation(tmp_path):
    write(tmp_path / "a.jsonl", NUMBERS)
    assert texts(tmp_path, path="a.jsonl", limit=2, eval={"split": "train[2:4]"}) == [["0", "1"], ["2", "3"]]


def test_overlapping_slices_of_a_hub_dataset_are_found_without_the_hub(tmp_path):
    data = {"path": "hf://datasets/owner/name", "split": "train[:90%]"}
    assert "overlap" in error_of(tmp_path, first_texts, **data, eval={"split": "train[-20%:]"}).message
    assert list(map(first_texts, opened(tmp_path, **data, eval={"split": "train[-10%:]"}))) == [None, None]


@pytest.mark.parametrize(
    ("names", "data", "expected"),
    [
        ("sales.jsonl support.jsonl extra_training.jsonl", {}, ["extra_training.jsonl sales.jsonl support.jsonl"]),
        ("b.csv a.jsonl c/d.parquet e.txt f.json", {}, ["a.jsonl b.csv c/d.parquet e.txt f.json"]),
        ("a.jsonl .b.jsonl .git/c.jsonl README.md LICENSE.txt dataset_info.json make.py", {}, ["a.jsonl"]),
        ("contest.jsonl license_terms.txt readme.jsonl", {}, ["contest.jsonl license_terms.txt readme.jsonl"]),
        ("a.jsonl holdout.jsonl", {"eval": {"path": "data/holdout.jsonl"}}, ["a.jsonl", "holdout.jsonl"]),
        ("a.jsonl holdout.jsonl", {"eval": {"split": "holdout"}}, ["a.jsonl", "holdout.jsonl"]),
        ("a.jsonl test.jsonl", {"eval": {"split": "test"}}, ["a.jsonl", "test.jsonl"]),
        ("a.csv x/eval1.csv x/eval2.csv", {"eval": {"path": "data/x"}}, ["a.csv", "x/eval1.csv x/eval2.csv"]),
        ("a.jsonl x.saved", {"eval": {"path": "data/x.saved"}}, ["a.jsonl", "x.saved"]),
        ("train-0.csv train-1.jsonl val.jsonl test.xlsx", {}, ["train-0.csv train-1.jsonl"]),
        ("train/test_cases.jsonl test/a.jsonl", {}, ["train/test_cases.jsonl"]),
        ("train.jsonl dev.jsonl", {"split": "validation"}, ["dev.jsonl"]),
        ("train_sft.jsonl train_gen.jsonl", {"split": "train_sft"}, ["train_sft.jsonl"]),
        ("data/train-00000-of-00001.csv data/extra-00000-of-00001.csv", {}, ["data/train-00000-of-00001.csv"]),
        ("a.jsonl test.jsonl", {"split": "all"}, ["a.jsonl test.jsonl"]),
    ],
)
def test_the_files_of_a_folder(tmp_path, names, data, expected):
    write_named(tmp_path, names)
    assert texts(tmp_path, path="data", **data) == [each.split() for each in expected]


@pytest.mark.parametrize(
    ("names", "data", "cause"),
    [
        ("sales.jsonl test.jsonl", {}, "unclear whether to train on test.jsonl"),
        ("a.jsonl test.jsonl val.jsonl", {"eval": {"split": "test"}}, "unclear whether to train on val.jsonl"),
        ("train.jsonl train_test.jsonl", {}, "fit two splits"),
        ("a.jsonl b.xlsx c.jsonl.zst", {}, "cannot be read: b.xlsx, c.jsonl.zst"),
        ("test.jsonl", {}, "has no split train, only test"),
    ],
)
def test_a_folder_that_is_unclear_is_an_error_that_lists_its_files(tmp_path, names, data, cause):
    write_named(tmp_path, names)
    listing = ", ".join(name for name in names.split() if not (data and name == "test.jsonl"))
    for read in (rows_of, first_texts):
        message = error_of(tmp_path, read, path="data", **data).message
        assert cause in message and message.endswith(listing)


def test_links_neither_repeat_a_file_nor_hide_the_evaluation_file(tmp_path):
    write_named(tmp_path, "a.jsonl b.jsonl")
    (tmp_path / "data/again.jsonl").symlink_to("a.jsonl")
    (tmp_path / "data/loop").symlink_to(".")
    (tmp_path / "valid.jsonl").symlink_to("data/b.jsonl")
    assert texts(tmp_path, path="data", eval={"path": "valid.jsonl"}) == [["a.jsonl"], ["b.jsonl"]]


def test_a_training_file_inside_the_evaluation_folder_is_an_error(tmp_path):
    write_named(tmp_path, "a.jsonl b.jsonl")
    assert error_of(tmp_path, path="data/a.jsonl", eval={"path": "data"}).path == "data.eval.path"


def test_a_readme_declares_subsets_and_their_files(tmp_path):
    write_named(tmp_path, "a.parquet b.parquet c.parquet")
    configs = [{"config_name": "one", "data_files": "a.parquet"}, {"config_name": "two", "data_files": "[bc].parquet"}]
    (tmp_path / "data/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert texts(tmp_path, path="data", subset="one") == [["a.parquet"]]
    assert texts(tmp_path, path="data", subset="two", eval={"path": "data/c.parquet"}) == [["b.parquet"], ["c.parquet"]]


def test_each_source_has_its_own_columns_and_its_own_place(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "a"}')
    (tmp_path / "b.csv").write_text("content\nb")
    listed = [{"path": "a.jsonl"}, {"path": "b.csv", "columns": {"text": "content"}}]
    data = {"sources": listed, "columns": {"text": "body"}}
    assert texts(tmp_path, **data, eval={"path": "b.csv"}) == [["a"], ["b"], ["b"]]
    assert (
        error_of(tmp_path, **data, eval={"path": "a.jsonl", "columns": {"text": "x"}}).path == "data.eval.columns.text"
    )
    (tmp_path / "b.csv").write_text("other\nb")
    assert error_of(tmp_path, **data).path == "data.sources.1.columns.text"
    (tmp_path / "a.jsonl").write_text('{"other": "a"}')
    assert error_of(tmp_path, **data).path == "data.columns.text"


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.saved"])
def test_ignored_columns_are_never_looked_at(tmp_path, name):
    rows = [{"text": "a", "Messages": "not JSON", "id": "1"}] * 2
    table = datasets.Dataset.from_list(rows)
    save = {"jsonl": table.to_json, "csv": table.to_csv, "parquet": table.to_parquet, "saved": table.save_to_disk}
    save[name.removeprefix("a.")](tmp_path / name)
    (source,) = opened(tmp_path, path=name, ignore_columns=["messages", "ID", "absent"])
    assert rows_of(source) == [{"text": "a"}] * 2


def test_the_digest_follows_the_rows_the_slice_the_limit_and_the_ignored_columns(tmp_path):
    write_named(tmp_path, "a.jsonl b.jsonl")
    changes = [{}, {"split": "train[:1]"}, {"limit": 1}, {"ignore_columns": ["a"]}, {"eval": {"path": "data/b.jsonl"}}]
    digests = [opened(tmp_path, path="data", **change)[0].digest() for change in changes]
    write_named(tmp_path, "c.jsonl")
    assert len({*digests, opened(tmp_path, path="data")[0].digest()}) == len(changes) + 1


@pytest.mark.parametrize("text", ["one\n\n  two\n", "[1] A note\n{not json}\n", '"Quoted," she said.\n'])
def test_a_text_file_is_one_document(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert texts(tmp_path, path="a.txt") == [[text]]


@given(st.text("ab \n", min_size=1).filter(str.strip), st.integers(2, 12))
def test_the_blocks_of_a_large_document_lose_nothing(tmp_path_factory, text, size):
    folder = tmp_path_factory.getbasetemp()
    (folder / "a.txt").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_text, "BLOCK_CHARACTERS", size)
        rows = list(opened(folder, path="a.txt")[0].rows(BadRows(stop_at_first=True)))
    blocks = [row.fields["text"] for row in rows]
    assert "".join(blocks) == text and all(0 < len(block) <= 2 * size for block in blocks)
    assert [row.continues for row in rows] == [True] * (len(rows) - 1) + [False]


def test_blocks_end_at_line_breaks_and_check_reads_only_the_first(tmp_path):
    (tmp_path / "a.txt").write_text("a line of a long book\n" * 150_000)
    (source,) = opened(tmp_path, path="a.txt")
    blocks = [row["text"] for row in rows_of(source)]
    assert len(blocks) == 4 and all(block.endswith("book\n") for block in blocks)
    assert first_texts(source) == blocks[:1]


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_arrow_gives_back_the_rows_that_it_padded_with_nulls(tmp_path, form):
    calls = [{"arguments": {"city": "Oslo", "days": [{"from": 1}, {"to": 2}]}}, {"arguments": {"unit": "C"}}]
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]}]
    table = datasets.Dataset(pa.Table.from_pylist(rows))
    (table.to_parquet if form == "parquet" else table.save_to_disk)(tmp_path / f"a.{form}")
    assert rows_of(opened(tmp_path, path=f"a.{form}")[0]) == rows


def test_json_columns_and_maps_of_arrow_are_decoded_with_their_own_nulls(tmp_path):
    tool = pa.array(['{"default": null}'], pa.json_())
    nested = pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([tool], ["arguments"]))
    pairs = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int32()))
    parquet.write_table(pa.table({"tool": tool, "calls": nested, "pairs": pairs}), tmp_path / "a.parquet")
    expected = {"tool": {"default": None}, "calls": [{"arguments": {"default": None}}], "pairs": {"a": 1}}
    assert rows_of(opened(tmp_path, path="a.parquet")[0]) == [expected]


@pytest.mark.parametrize(
    ("split", "expected"),
    [("train[:20%]", "012"), ("train[5:]", "567"), ("train[:-5]", "012"), ("train[-5:]", None), ("train[50%:]", None)],
)
def test_the_first_rows_of_a_large_file_need_no_pass_over_it(tmp_path, monkeypatch, split, expected):
    monkeypatch.setattr(sources, "_SMALL_BYTES", 10)
    write(tmp_path / "a.jsonl", NUMBERS * 2000)
    with (tmp_path / "a.jsonl").open("ab") as file:
        file.write(b"\xff")  # a reader that came this far would raise
    assert first_texts(opened(tmp_path, path="a.jsonl", split=split)[0], 3) == (expected and list(expected))


def test_the_first_rows_of_a_folder_import_nothing_heavy(tmp_path):
    write_named(tmp_path, "a.jsonl b.csv x.saved")
    script = """if True:
        import pathlib, sys
        from shardplan.compiler.passes.data import Data, resolve_data
        from shardplan.data.sources import BadRows, sources_of
        data = resolve_data(Data(path="data", eval={"path": "data/x.saved"}), ".")
        trained, evaluated = (each.first_rows(BadRows(), 5) for each in sources_of(data, pathlib.Path(sys.argv[1])))
        print(len(list(trained)), evaluated, {"torch", "datasets", "pyarrow", "numpy"} & set(sys.modules))
    """
    assert run([sys.executable, "-c", script, tmp_path], timeout=60).stdout == "2 None set()\n"
