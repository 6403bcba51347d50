from hypothesis import given
from hypothesis import strategies as st

from shardplan.data.packing import assign_examples, assign_in_groups

LENGTHS = st.lists(st.integers(1, 100), min_size=1, max_size=40)


@given(LENGTHS, st.integers(1, 9), st.integers(1, 300), st.sampled_from(["packed", "padded", "single"]))
def test_each_example_runs_once_within_the_budget_and_all_ranks_take_every_round(lengths, ranks, budget, batching):
    rounds = assign_examples(lengths, ranks, budget, batching)
    assert all(len(bins) == ranks and any(bins) for bins in rounds)
    bins = [each for bins in rounds for each in bins]
    assert sorted(example for each in bins for example in each) == list(range(len(lengths)))
    for sizes in ([lengths[example] for example in each] for each in bins if len(each) > 1):
        assert batching != "single"
        assert (sum(sizes) if batching == "packed" else max(sizes) * len(sizes)) <= budget


@given(LENGTHS, st.integers(1, 9))
def test_ranks_differ_by_at_most_one_example(lengths, ranks):
    (bins,) = assign_examples(lengths, ranks, 10**6, "packed")
    loads = [sum(lengths[example] for example in each) for each in bins]
    assert max(loads) - min(loads) <= max(lengths)


@given(LENGTHS, st.integers(1, 9), st.integers(1, 9))
def test_router_groups_do_not_depend_on_the_ranks(lengths, ranks, size):
    groups = [sorted(example for each in bins for example in each) for bins in assign_in_groups(lengths, ranks, size)]
    assert groups == [list(range(len(lengths)))[start : start + size] for start in range(0, len(lengths), size)]


@given(LENGTHS, st.integers(1, 4), st.integers(1, 9), st.sampled_from(["packed", "padded"]))
def test_a_pipeline_gets_its_micro_batches_if_there_are_examples_for_them(lengths, ranks, fewest, batching):
    rounds = assign_examples(lengths, ranks, 10**6, batching, fewest)
    assert all(any(bins) for bins in rounds) and len(rounds) >= min(fewest, len(lengths) // ranks)
    assert sorted(example for bins in rounds for each in bins for example in each) == list(range(len(lengths)))
