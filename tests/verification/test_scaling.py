from hypothesis import given
from hypothesis import strategies as st

from shardplan.compiler.parallel.mesh import divisors
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.verification.scaling import scaled_down


@given(st.integers(1, 6), st.integers(1, 48), st.sampled_from([1, 2, 4, 8]), st.data())
def test_a_scaled_layout_keeps_its_axes_and_fills_eight_ranks(replicate, shard, tensor, data):
    expert = data.draw(st.sampled_from(divisors(shard * tensor)))
    original = Parallel(replicate=replicate, shard=shard, tensor=tensor, expert=expert)
    scaled = scaled_down(Mesh.of(original), 8)
    assert [degree > 1 for _, degree in scaled] == [degree > 1 for _, degree in original]
    assert scaled.shard * scaled.tensor % scaled.expert == 0
    assert Mesh.of(scaled).devices <= 8
    if shard >= 8:
        assert Mesh.of(scaled).devices == 8
    if Mesh.of(original).devices <= 8:
        assert scaled == original


@given(st.integers(1, 8), st.integers(1, 16), st.integers(1, 16), st.integers(1, 8))
def test_context_and_pipeline_are_kept_too(shard, context, pipeline, most_ranks):
    original = Parallel(shard=shard, context=context, pipeline=pipeline)
    scaled = scaled_down(Mesh.of(original), most_ranks)
    assert [degree > 1 for _, degree in scaled] == [degree > 1 for _, degree in original]
    assert scaled.devices <= max(most_ranks, 2 ** sum(degree > 1 for _, degree in original))
