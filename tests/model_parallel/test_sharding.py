import itertools
import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskwork.checkpoint import weights
from maskwork.model_parallel.mesh import AXES, Mesh
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.model_parallel.stages import balanced_stages


@given(st.tuples(*[st.integers(1, 3)] * len(AXES)), st.sets(st.sampled_from(AXES)), st.data())
def test_a_group_is_a_slice_of_the_grid_of_ranks(sizes, axes, data):
    grid = np.arange(math.prod(sizes)).reshape(sizes)
    mesh = Mesh(dict(zip(AXES, sizes, strict=True)), data.draw(st.integers(0, grid.size - 1)))
    place = np.unravel_index(mesh.rank, sizes)
    ranks = grid[tuple(slice(None) if axis in axes else at for axis, at in zip(AXES, place, strict=True))].ravel()
    group = mesh.along(*axes)
    assert [group.member(index).rank for index in range(group.size)] == list(ranks) and ranks[group.index] == mesh.rank
    assert list(ranks) in group.everywhere() and sorted(np.ravel(group.everywhere())) == list(range(grid.size))
    assert [row for rank in ranks for row in mesh.at(rank).along(*axes).share(10)] == list(range(10))


@given(
    st.integers(1, 11),
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from([0, 1]),
    st.integers(1, 4),
    st.lists(st.floats(0, 1), max_size=4),
)
def test_the_boxes_of_any_flat_cuts_tile_the_tensor_once(rows, heads, size, split, ranks, cuts):
    spec = ParamSpec("x", (rows, heads * ranks, size), {"tensor": split}, 1.0, 0.0, True)
    whole = torch.arange(math.prod(spec.shape)).view(spec.shape)
    covered = torch.zeros(rows, heads * ranks * size)
    padded = torch.cat((whole, torch.full((-rows % ranks * (split == 0), *spec.shape[1:]), -1)))
    for rank, share in enumerate(padded.chunk(ranks, split)):
        flat = share.flatten()
        for start, stop in itertools.pairwise(sorted({0, len(flat), *(int(cut * len(flat)) for cut in cuts)})):
            for offset, box in spec.boxes(Mesh({"tensor": ranks}, rank), start, stop - start):
                assert torch.equal(flat[start + offset :][: box.size], whole.flatten(1)[box.slices()].flatten())
                covered[box.slices()] += 1
    assert (covered == 1).all()


@given(st.integers(0, 2000), st.integers(1, 999), st.integers(0, 200), st.integers(1, 99))
def test_first_weights_do_not_depend_on_the_share_that_is_read(row, rows, column, columns):
    initial = weights.InitialWeights({"x": ParamSpec("x", (3000, 300), {"tensor": 0}, 0.5, 0.0, True)}, 7)
    box = Box(row, rows, column, columns)
    whole = initial.read("x", Box(0, 3000, 0, 300))
    assert torch.equal(initial.read("x", box), whole[box.slices()]) and abs(whole.std() - 0.5) < 0.01


@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.integers(1, 8))
def test_no_split_has_a_cheaper_slowest_stage(costs, stages):
    stages = min(stages, len(costs))
    spans = balanced_stages(costs, stages)
    every = ([0, *cuts, len(costs)] for cuts in itertools.combinations(range(1, len(costs)), stages - 1))
    assert [layer for span in spans for layer in span] == list(range(len(costs))) and all(spans)
    assert max(sum(costs[layer] for layer in span) for span in spans) == min(
        max(sum(costs[a:b]) for a, b in itertools.pairwise(bounds)) for bounds in every
    )


@given(st.integers(1, 700), st.integers(1, 8))
def test_a_padded_vocabulary_has_aligned_shards_that_hold_each_row_once(size, ranks):
    spec = ParamSpec("x", (size, 3), {"tensor": 0}, 1.0, 0.0, True, shard_multiple=64)
    rows, _ = spec.local_shape(Mesh({"tensor": ranks}))
    held = [box for rank in range(ranks) for _, box in spec.boxes(Mesh({"tensor": ranks}, rank), 0, 3 * rows)]
    assert rows % 64 == 0 and rows * ranks - size < 64 * ranks
    assert [row for box in held for row in range(box.row, box.row + box.rows)] == list(range(size))
