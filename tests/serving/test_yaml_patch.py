import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardplan.serving.dynamo.yaml_patch import patched
from tests.serving.documents import load


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a:   'x'  # why\nb: 1", "a:   'y'  # why\nb: 1"),
        ("a:\n    - x\n    # about y\n    - y  # gone\n    - z\n", "a:\n    - x\n    # about y\n    # gone\n    - z\n"),
        ("a:\n- x  # last\n\n# next\nb: 1\n", 'a:\n- x  # last\n- --y\n- "2"\n- "on"\n\n# next\nb: 1\n'),
        ("- multinode:\n    nodeCount: 2  # two\n  name: a\n", "- # two\n  name: a\n"),
        ("a:\n  b: |\n    x\n\nc: 1\n", "a:\n  b: |\n    x\n  d:\n    e: 2\n\nc: 1\n"),
        ("a: [w, x,  y]\n", 'a: [x,  y, "z"]\n'),
        ("a: [\n  x,  # one\n  y,\n  z\n]\n", "a: [\n  x  # one\n  ,\n  z\n]\n"),
        ("a:\nb: {}\nc: []\n", 'a: {"x": 1}\nb: {"y": 2}\nc: ["z"]\n'),
        ("a: >-\n  run\n  --x 1\nb: 1\n", "a: >-\n  run\n  --x 2\n  --y\nb: 1\n"),
        ("a: &s\n  gpu: 1\nb: *s  # same\n", "a: &s\n  gpu: 1\nb:  # same\n  gpu: 2\n"),
        ("a: &s\n  gpu: 1\nb: *s\n", "a: &s\n  gpu: 2\nb:\n  gpu: 1\n"),
        ("a: &s {x: 1, z: 1}\nb:\n  <<: *s\n  z: 2\n", "a: &s {x: 1, z: 1}\nb:\n  <<: *s\n  z: 3\n"),
        ("a: &s {x: 1}\nb:\n  <<: *s\n", "a: &s {x: 1}\nb:\n  <<:\n    x: 2\n"),
        ("a: &s [1]\nb:\n  c: *s\nd: 1\n", "a: &s [1]\nb:\n  c: *s\n  e: 1\nd: 1\n"),
    ],
)
def test_only_what_must_change_does(before, after):
    assert patched(before, load(before), load(after)) == after


words = st.lists(
    st.sampled_from(["--a", "1", "b c", "", '{"d": "e\'f"}', "no", "# g", "h: i", "j\nk", "é"]), max_size=5
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(
        [
            "k:\n  args:\n  - --a  # x\n  - '1'\n  - b c\n  z: 1\n",
            "k: {args: [--a, '1', b c], z: 1}",
            'k:\n  z: &n "1"\n  args:\n    - --a\n    - *n\n',
            "k:\n  z: 1\n  args:\n  - >-\n    b\n    c\n",
        ]
    ),
    words,
)
def test_any_list_of_words_reads_back(text, new):
    old = load(text)
    wanted = {"k": old["k"] | {"args": new}}
    assert load(patched(text, old, wanted)) == wanted
