"""A mesh's coordinates, strides and data ranks agree with each other."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from shardplan.compiler.parallel.mesh import divisors
from shardplan.schemas.mesh import DATA_AXES, DENSE_VIEW, EXPERT_VIEW, Mesh, Parallel


@st.composite
def meshes(draw):
    degrees = {axis.value: draw(st.integers(1, 4)) for axis in DENSE_VIEW}
    expert = draw(st.sampled_from(divisors(Parallel(**degrees).expert_span)))
    return Mesh.of(Parallel(**degrees, expert=expert))


def place(mesh, rank, axes):
    return tuple(mesh.coordinates(rank)[axis] for axis in axes)


def in_row_major_order(mesh, axes):
    return list(itertools.product(*(range(mesh.size(axis)) for axis in axes)))


@given(meshes())
def test_each_view_numbers_every_rank_in_row_major_order(mesh):
    for view in (DENSE_VIEW, EXPERT_VIEW):
        assert [place(mesh, rank, view) for rank in range(mesh.devices)] == in_row_major_order(mesh, view)


@given(meshes())
def test_coordinates_times_strides_give_the_rank(mesh):
    for view, rank in itertools.product((DENSE_VIEW, EXPERT_VIEW), range(mesh.devices)):
        assert sum(mesh.coordinates(rank)[axis] * mesh.stride(axis) for axis in view) == rank


@given(meshes())
def test_the_data_rank_numbers_the_places_along_the_data_axes(mesh):
    shares = in_row_major_order(mesh, DATA_AXES)
    assert len(shares) == mesh.data_ranks == mesh.replicate * mesh.shard
    for rank in range(mesh.devices):
        assert mesh.data_rank(rank) == shares.index(place(mesh, rank, DATA_AXES))
