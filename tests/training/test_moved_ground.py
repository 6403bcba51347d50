"""A resumed run notices what has changed under it, and runs nothing that its folder holds."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

from shardplan import ShardplanError, apply_plan, check_file, load_checkpoint, load_plan
from shardplan.files.checksums import checksum_of, with_checksum
from shardplan.files.formats import parse_record, write_record
from shardplan.schemas.runs import CheckpointRecord
from shardplan.training.export import export_checkpoint
from shardplan.training.loop import train
from tests.damage import edit_json, edit_largest_tensor, zero_the_middle
from tests.jobs import LORA, save_model
from tests.ranks import ROOT
from tests.runs import assert_same_run, column, run_plan, write_project
from tests.training.test_loop import run, saved

pytestmark = pytest.mark.usefixtures("one_process")
TUNED = {"init": "pretrained", "adapter": LORA}


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


def change_one_value(tensor):
    tensor[17, 5] += 0.001
    return tensor


def test_other_base_weights_are_refused_and_the_same_ones_in_other_files_are_not(project):
    model = save_model(project / "model", "llama")
    run(project, steps=1, **TUNED)
    (project / "model" / "model.safetensors").unlink()
    model.save_pretrained(project / "model", max_shard_size="60KB")
    assert column(run(project, steps=2, **TUNED), "step") == [1, 2]

    edit_largest_tensor(project, change_one_value)
    plan = run_plan(project, **TUNED)
    write_record(project / "plan.json", plan)
    assert "weights-rewritten" in [each.code for each in check_file(project / "plan.json").diagnostics]
    for attempt in (
        lambda: train(plan, project),
        lambda: export_checkpoint(plan, project, project / "exported"),
        lambda: load_checkpoint(apply_plan(plan, project), project / "out" / "checkpoints"),
    ):
        with pytest.raises(ShardplanError, match="weight files have changed"):
            attempt()
    assert column(project / "out", "step") == [1, 2]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, name, capsys):
    out = run(project, checkpoint_every=2)
    zero_the_middle(out / "checkpoints" / "step-4" / name)
    with pytest.raises(ShardplanError, match=name):
        export_checkpoint(run_plan(project), project, project / "exported")
    assert_same_run(run(project, steps=5, checkpoint_every=3), run(project, steps=5, output="whole"))
    assert "resuming after step 2" in capsys.readouterr().err and saved(out) == ["step-3", "step-4.damaged", "step-5"]


def test_a_changed_number_in_a_record_is_damage_too(project, capsys):
    out = run(project, checkpoint_every=2)
    edit_json(out / "checkpoints/step-4/checkpoint.json", progress={"step": 4, "examples": 90})
    edit_json(next(out.glob(".tokens/*.json")), digest="0" * 64)
    assert_same_run(run(project, steps=5), run(project, steps=5, output="whole"))
    assert "resuming after step 2" in capsys.readouterr().err


def test_a_run_with_no_sound_checkpoint_stops_and_changes_nothing(project):
    out = run(project, checkpoint_every=2)
    for file in out.glob("checkpoints/*/*.distcp"):
        zero_the_middle(file)
    with pytest.raises(ShardplanError, match=r"no checkpoint in .* is sound: .*step-4.* does not match its checksum"):
        run(project, steps=6)
    assert saved(out) == ["step-2", "step-4"] and column(out, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("damage", [zero_the_middle, lambda file: os.truncate(file, 300), Path.unlink])
def test_a_damaged_token_cache_is_rebuilt(project, damage):
    (tokens,) = run(project, steps=2).glob(".tokens/*.arrow")
    damage(tokens)
    assert_same_run(run(project), run(project, output="whole"))


@pytest.fixture
def released(tmp_path):
    return Path(shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "run"))


def test_damage_is_found_in_a_released_checkpoint_which_has_no_checksums(released):
    zero_the_middle(released / "out/checkpoints/step-1/__0_0.distcp")
    with pytest.raises(ShardplanError, match=r"is sound: .*distcp"):
        train(load_plan(released / "plan.json"), released)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("is_released", [True, False])
@pytest.mark.parametrize("problem", ["refers to posix.mkdir", "BytesStorageMetadata"])
def test_resuming_runs_nothing_from_the_folder(released, project, is_released, problem):
    """The record is made to fit the changed index, as someone who meant harm would make it."""
    folder, plan = (released, load_plan(released / "plan.json")) if is_released else (project, run_plan(project))
    checkpoint = (released / "out" if is_released else run(project, steps=1)) / "checkpoints" / "step-1"
    index = pickle.loads((checkpoint / ".metadata").read_bytes())
    entry = MakesAFolder(folder / "ran") if "mkdir" in problem else BytesStorageMetadata()
    index.state_dict_metadata[next(iter(index.state_dict_metadata))] = entry
    (checkpoint / ".metadata").write_bytes(pickle.dumps(index))
    files = [file for file in checkpoint.iterdir() if file.name != "checkpoint.json"]
    checksums = {} if is_released else {"checksums": {file.name: checksum_of(file) for file in files}}
    record = checkpoint / "checkpoint.json"
    edit_json(record, file_sizes={file.name: file.stat().st_size for file in files}, **checksums)
    if not is_released:
        write_record(record, with_checksum(parse_record(record, record.read_text(), CheckpointRecord)))
    for attempt in (lambda: train(plan, folder), lambda: export_checkpoint(plan, folder, folder / "exported")):
        with pytest.raises(ShardplanError, match=problem):
            attempt()
    assert not (folder / "ran").exists()
