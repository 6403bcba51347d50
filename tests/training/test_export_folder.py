"""Replacing an export: it deletes nothing that it did not write, wherever it is killed."""

import itertools
import json
import os
import shutil
from contextlib import ExitStack
from unittest import mock

import pytest

from shardplan import ShardplanError
from shardplan.files import export_folders
from shardplan.files.export_folders import begin_export, publish_export, require_replaceable
from shardplan.files.export_manifest import MANIFEST

MERGED = {"README.md": "card 1", "config.json": "1", "model.safetensors": "1", "tokenizer.json": "1"}
MERGED |= {"adapter/adapter_config.json": "1", "additional_chat_templates/a.jinja": "1"}
ADAPTER = {"README.md": "card 2", "adapter_config.json": "2", "tokenizer.json": "2"}
ADAPTER |= {"additional_chat_templates/b.jinja": "2"}
USERS = {".git/HEAD": "main", "notes/deep/a.txt": "a", "adapter/mine.txt": "b", "model-q4.safetensors": "c"}


@pytest.fixture(autouse=True)
def without_syncing():
    with mock.patch.object(export_folders, "sync"):
        yield


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def export(folder, files):
    write(begin_export(folder), files)
    publish_export(folder)


def contents(folder):
    entries = (each for each in folder.rglob("*") if each.name != MANIFEST and (each.is_symlink() or each.is_file()))
    return {
        str(each.relative_to(folder)): each.readlink() if each.is_symlink() else each.read_text() for each in entries
    }


def test_the_users_files_stay_and_the_earlier_exports_go(tmp_path, capsys):
    export(out := tmp_path / "model", MERGED)
    write(out, USERS | {"README.md": "mine"})
    write(tmp_path, {"elsewhere/file": "kept"})
    links = {"link": tmp_path / "elsewhere", "dangling": tmp_path / "absent"}
    for name, target in links.items():
        (out / name).symlink_to(target)
    before = out.stat().st_ino
    for _ in range(2):
        export(out, ADAPTER)
        assert contents(out) == ADAPTER | USERS | links | {"README.md": "mine"}
    assert "README.md" not in json.loads((out / MANIFEST).read_text())["files"]
    assert out.stat().st_ino == before  # a shell that is in the folder stays in it
    assert set(tmp_path.iterdir()) == {tmp_path / "elsewhere", out} and (tmp_path / "elsewhere/file").exists()
    assert capsys.readouterr().err == ""


def test_an_untouched_export_is_replaced_whole(tmp_path):
    export(out := tmp_path / "new" / "model", MERGED)
    export(out, ADAPTER)
    assert contents(out) == ADAPTER and not (out / "adapter").exists()


def test_an_edited_file_is_kept_under_another_name_if_it_is_in_the_way(tmp_path, capsys):
    export(out := tmp_path / "model", MERGED)
    write(out, {"tokenizer.json": "x", "config.json": "y", "additional_chat_templates/a.jinja": "z"})
    export(out, ADAPTER)
    kept = {"tokenizer.json.kept": "x", "config.json.kept": "y", "additional_chat_templates/a.jinja": "z"}
    assert contents(out) == ADAPTER | kept
    said = capsys.readouterr().err
    assert f"{out / 'tokenizer.json'} is not as an export wrote it, so it is kept as tokenizer.json.kept" in said
    write(out, {"tokenizer.json": "w"})
    export(out, ADAPTER)
    assert contents(out) == ADAPTER | kept | {"tokenizer.json.kept-2": "w"}


def test_edited_weights_are_kept_though_their_size_is_the_same(tmp_path):
    export(out := tmp_path / "model", {"model.safetensors": "1234", "adapter/adapter_model.safetensors": "1234"})
    write(out, {"model.safetensors": "1235"})
    export(out, ADAPTER)
    assert contents(out) == ADAPTER | {"model.safetensors.kept": "1235"}


def test_a_model_that_the_user_merged_into_an_adapter_of_format_1_is_kept_and_its_template_set_aside(tmp_path):
    own = {"adapter_config.json": "1", "shardplan_adapter.json": "1", MANIFEST: ""}
    others = {"model.safetensors": "mine", "config.json": "mine", "chat_template.jinja": "old"}
    write(out := tmp_path / "model", own | others)
    export(out, ADAPTER)
    assert contents(out) == ADAPTER | {f"{name}.kept": text for name, text in others.items()}


def test_nothing_is_deleted_or_written_through_a_link_or_outside_the_folder(tmp_path):
    export(out := tmp_path / "model", MERGED)
    (out / "adapter").rename(tmp_path / "moved")
    (out / "adapter").symlink_to(tmp_path / "moved")
    manifest = json.loads((out / MANIFEST).read_text())
    for name in ("../moved/adapter_config.json", str(tmp_path / "moved/adapter_config.json")):
        manifest["files"][name] = manifest["files"]["config.json"]
    (out / MANIFEST).write_text(json.dumps(manifest))
    export(out, {"adapter/adapter_config.json": "2"})
    assert contents(out) == {"adapter/adapter_config.json": "2", "adapter.kept": tmp_path / "moved"}
    assert contents(tmp_path / "moved") == {"adapter_config.json": "1"}


def test_an_export_of_format_1_loses_only_its_weights_and_descriptors(tmp_path):
    shards = {"model-00001-of-00002.safetensors": "1", "model.safetensors.index.json": "1"}
    others = {"README.md": "mine", "vocab.json": "same", "additional_chat_templates/a.jinja": "1"}
    write(out := tmp_path / "model", MERGED | USERS | shards | others | {MANIFEST: ""})
    export(out, ADAPTER | {"vocab.json": "same"})
    assert contents(out) == ADAPTER | USERS | others | {"tokenizer.json.kept": "1"}


def test_with_a_damaged_manifest_nothing_is_deleted(tmp_path):
    write(out := tmp_path / "model", {"model.safetensors": "1", MANIFEST: '{"files'})
    export(out, ADAPTER)
    assert contents(out) == ADAPTER | {"model.safetensors.kept": "1"}


def test_only_a_new_or_empty_folder_or_an_export_is_replaceable(tmp_path):
    write(tmp_path, {"full/notes": "", "file": "", f"export/{MANIFEST}": ""})
    (tmp_path / "empty").mkdir()
    for name in ("absent", "empty", "export"):
        require_replaceable(tmp_path / name)
    for name in ("full", "file"):
        with pytest.raises(ShardplanError, match="not an earlier export"):
            require_replaceable(tmp_path / name)
    shutil.copytree(tmp_path / "export", tmp_path / ".export.replacing")
    with pytest.raises(ShardplanError, match="an interrupted export"):
        require_replaceable(tmp_path / "export")


class Killed(BaseException):
    pass


def stopped_export(folder, files, changes, error):
    """Raises `error` in place of the change to the disk that follows the first `changes`. Says whether it did."""
    count = itertools.count()

    def counted(function):
        def call(*arguments, **options):
            if next(count) == changes:
                raise error
            return function(*arguments, **options)

        return call

    with ExitStack() as stack:
        for name in ("rename", "replace", "unlink", "rmdir"):
            stack.enter_context(mock.patch.object(os, name, counted(getattr(os, name))))
        try:
            export(folder, files)
        except (Killed, ShardplanError):
            return True
    return next(count) > changes


@pytest.mark.parametrize("error", [Killed(), OSError(5, "Input/output error")], ids=["kill", "disk error"])
@pytest.mark.parametrize("is_format_1", [False, True])
def test_the_next_export_recovers_from_a_stop_at_any_point(tmp_path, error, is_format_1):
    edits = USERS | {"README.md": "mine", "tokenizer.json": "edited"}
    expected = ADAPTER | USERS | {"README.md": "mine", "tokenizer.json.kept": "edited"}
    if is_format_1:
        expected |= {"additional_chat_templates/a.jinja": "1"}
    for changes in itertools.count():
        export(out := tmp_path / str(changes) / "model", MERGED)
        write(out, edits | ({MANIFEST: ""} if is_format_1 else {}))
        if not stopped_export(out, ADAPTER, changes, error):
            break
        assert not out.exists() or contents(out) in (MERGED | edits, expected)
        stopped_export(out, ADAPTER, 1, error)
        export(out, ADAPTER)
        assert contents(out) == expected
        assert list(out.parent.iterdir()) == [out]
    assert changes > 10
