"""Specs as people save and type them, and the limits on what is read."""

import json
import re

import pytest

from shardplan import ShardplanError, Spec, check_file, read_spec
from shardplan.files import text
from shardplan.files.peer_keys import PEER_KEYS
from shardplan.files.validation import known_paths
from tests.jobs import write_config

SPEC = """\
model:
  source: model
  init: random
cluster: {devices_per_node: 2, device: cpu}
data:
  path: café.jsonl
  shuffle: false
train:
  steps: 1000
  checkpoint_every: 1000
  optimizer: {lr: 1.0e-4}
"""


def saved(folder, content):
    (folder / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / "job.yaml"


def errors_in(file):
    return [found for found in check_file(file).diagnostics if found.severity == "error"]


SAME = {
    "byte-order mark and CRLF": "\ufeff" + SPEC.replace("\n", "\r\n"),
    "1e-4": SPEC.replace("1.0e-4", "1e-4"),
    "quoted numbers": SPEC.replace("1.0e-4", '"1e-4"').replace("steps: 1000", "steps: '1000'"),
    "other spellings": SPEC.replace("steps: 1000", "steps: 1_000").replace("every: 1000", "every: 1e3"),
    "a leading zero": SPEC.replace("steps: 1000", "steps: 01000"),
    "no": SPEC.replace("false", "no"),
    "an anchor": SPEC.replace("steps: 1000", "steps: &n 1000").replace("every: 1000", "every: *n"),
    "a merge": SPEC.replace("  init: random", "  <<: {init: random, source: other}"),
    "markers and comments": f"# mine\n---\n{SPEC}\nadapter:\n  # scheme: lora\n...\n",
    "JSON with tabs": json.dumps(
        {
            "model": {"source": "model", "init": "random"},
            "cluster": {"devices_per_node": 2, "device": "cpu"},
            "data": {"path": "café.jsonl", "shuffle": False},
            "train": {"steps": 1000, "checkpoint_every": 1000, "optimizer": {"lr": 1e-4}},
        },
        indent="\t",
    ),
}


@pytest.mark.parametrize("way", SAME)
def test_the_way_of_writing_changes_nothing(tmp_path, way):
    assert read_spec(saved(tmp_path, SAME[way])) == read_spec(saved(tmp_path, SPEC))


WRONG = {
    "a repeated key": (SPEC + "  steps: 5\n", 12, 'duplicate key "steps"'),
    "a repeated section": (SPEC + "train: {seed: 1}\n", 12, 'duplicate key "train"'),
    "a repeated key beside a merge": (SPEC + "  <<: {seed: 1}\n  steps: 5\n", 13, 'duplicate key "steps"'),
    "two documents": (SPEC + "---\noutput: a\n", 12, "another document"),
    "tabs": (SPEC.replace("  init", "\tinit"), 3, "indent with spaces"),
    "a thousands separator": (SPEC.replace("steps: 1000", "steps: 1,000"), 9, "not '1,000'"),
    "a decimal comma": (SPEC.replace("1.0e-4", "0,001"), 11, "unknown key"),
    "half a step": (SPEC.replace("steps: 1000", "steps: 2.5"), 9, "not 2.5"),
    "true as a number": (SPEC.replace("steps: 1000", "steps: true"), 9, "not true or false"),
    "not a number": (SPEC.replace("1.0e-4", ".nan"), 11, "finite"),
    "a number as a name": (SPEC + "output: 007\n", 12, "put it in quotes"),
    "a date as a name": (SPEC + "output: 2024-01-02\n", 12, "put it in quotes"),
    "a Python tag": (SPEC + "output: !!python/name:os.getcwd\n", 12, "could not determine a constructor"),
    "two warm-ups": (SPEC + "  schedule: {warmup_steps: 1, warmup_ratio: 0.1}\n", 12, "not both"),
    "two kinds of evaluation": (SPEC.replace("shuffle: false", "eval: {path: a, fraction: 0.1}"), 7, "or else a"),
    "two amounts held out": (SPEC.replace("shuffle: false", "eval: {rows: 1, fraction: 0.1}"), 7, "not both"),
    "no times an epoch": (SPEC + "  eval_every: {per_epoch: 0}\n", 12, "per_epoch should be greater than 0"),
    "UTF-16": (SPEC.encode("utf-16"), None, "is not UTF-8"),
    "Windows-1252": (SPEC.encode("cp1252"), None, "is not UTF-8"),
}


@pytest.mark.parametrize("way", WRONG)
def test_a_mistake_is_named_with_its_line(tmp_path, way):
    content, line, cause = WRONG[way]
    with pytest.raises(ShardplanError, match=cause) as raised:
        read_spec(saved(tmp_path, content))
    assert raised.value.diagnostics[0].line == line


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
PAST_LIMITS = {
    "size": SPEC + "#" * 2**20,
    "nesting": "a: " + "[" * 100_000,
    "aliases": BOMB,
    "a cycle": "a: &a [*a]",
    "values": "a: [" + "1, " * 300_000 + "]",
}


@pytest.mark.parametrize("limit", PAST_LIMITS)
def test_a_spec_past_a_limit_is_refused(tmp_path, limit):
    (found,) = errors_in(saved(tmp_path, PAST_LIMITS[limit]))
    assert "past the limits" in found.message


@pytest.mark.parametrize(
    ("changes", "edit", "cause"),
    [
        ({"num_hidden_layers": 10**9}, ("", ""), "layers is past the limit"),
        ({"vocab_size": 10**15}, ("", ""), "is past the limit"),
        ({"num_labels": 10**9}, ("", ""), "is past the limit"),
        ({}, ("devices_per_node: 2", "nodes: 1000000000"), "devices is past the limit"),
        ({}, ("steps: 1000", "epochs: 1e300"), "train.epochs should be less"),
        ({}, ("steps: 1000", "batch_size: 100000000"), "train.batch_size should be less"),
    ],
)
def test_a_job_past_a_limit_is_refused(tmp_path, changes, edit, cause):
    write_config(tmp_path / "model", "llama", **changes)
    (found,) = errors_in(saved(tmp_path, SPEC.replace(*edit)))
    assert cause in found.message


def test_a_config_of_real_size_is_read_and_one_past_the_limit_is_not(tmp_path, monkeypatch):
    write_config(tmp_path / "model", "llama", notes="x" * 4_000_000)
    assert check_file(saved(tmp_path, SPEC)).ok
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 2**20)
    assert "past the limit of 1 MiB" in errors_in(tmp_path / "job.yaml")[0].message


def hint_for(folder, **sections):
    spec = {"model": {"source": "model"}, "cluster": {"device": "cpu"}} | sections
    with pytest.raises(ShardplanError) as raised:
        read_spec(saved(folder, json.dumps(spec)))
    (found,) = raised.value.diagnostics
    assert found.code == "unknown-key"
    return found.hint


def test_each_peer_key_is_listed_once_and_points_at_keys_that_exist():
    paths = known_paths(Spec)
    names = [name for each in PEER_KEYS for name in each.names.split()]
    assert len(names) == len(set(names))
    assert not {path.rpartition(".")[2] for path in paths} & set(names)
    for each in PEER_KEYS:
        assert each.target in paths or (each.target is None and each.difference)
        assert set(re.findall(r"\b\w+(?:\.\w+)+", each.difference)) <= paths


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("micro_batch_size", "train.micro_batch_tokens: it counts tokens, not examples"),
        ("gradient_accumulation_steps", "train.batch_size: it is the whole step"),
        ("lora_alpha", "adapter.alpha"),
        ("learning_rate", "train.optimizer.lr"),
        ("load_best_model_at_end", "train.keep_best"),
        ("ddp_timeout", "train.timeout_seconds"),
    ],
)
def test_a_peers_key_is_told_what_it_is_here_in_any_section(tmp_path, key, words):
    for sections in ({key: 1}, {"train": {key: 1}}, {"adapter": [{key: 1}]}, {"train": {"optimizer": {key: 1}}}):
        assert hint_for(tmp_path, **sections).startswith(f"here that is {words}")


def test_a_suggested_key_belongs_to_the_same_kind_of_section(tmp_path):
    assert hint_for(tmp_path, adapter={"net_alpha": 8}) == "did you mean alpha?"
    assert hint_for(tmp_path, adapter={"scheme": "sdlora", "net_alpha": 8}) == "did you mean network_alpha?"
    assert "momentum" not in hint_for(tmp_path, train={"optimizer": {"momentun": 0.9}})
    assert hint_for(tmp_path, adapter={"network_alpha": 8}).startswith("remove it")
    assert "parallel.tensor" not in hint_for(tmp_path, serving={"tensor_parallel_size": 2})
