"""The manifest's index against a plain list of every rank's boxes."""

from hypothesis import given
from hypothesis import strategies as st

from maskwork.checkpoint.index import index_of_file, joined
from maskwork.distributed.gloo import children
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import Box, ParamSpec


def saved(spec, tensor, replicas, share, first):
    """Every rank's boxes and the index. ZeRO's partitions have `share` elements; the tensor begins at `first`."""
    size, listed = Box.whole(spec.local_shape(Mesh({"tensor": tensor}))).size, []

    def of_subtree(rank):
        mesh = Mesh({"data": replicas, "tensor": tensor}, rank)
        start, stop = (min(max(0, (mesh.gradients.index + end) * share - first), size) for end in (0, 1))
        is_copy = spec.copies(mesh).index
        boxes = [] if is_copy else [box for _, box in spec.boxes(mesh, start, stop - start)]
        listed.extend((rank, box) for box in boxes)
        index = index_of_file(rank, [("w", box) for box in boxes], {"w": spec.shard(mesh)})
        for child in children(rank, tensor * replicas):
            index = joined(index, of_subtree(child))
        return index

    return listed, of_subtree(0)["w"]


@given(
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
    st.sampled_from([{}, {"tensor": 0}, {"tensor": 1}]),
    st.integers(1, 4),
    st.integers(1, 40),
    st.integers(0, 50),
    st.builds(Box, st.integers(0, 9), st.integers(1, 20), st.integers(0, 9), st.integers(1, 20)),
)
def test_it_finds_exactly_the_boxes_that_overlap(shape, sharding, tensor, replicas, first, wanted):
    spec = ParamSpec("w", shape, sharding, 1, 0, True)
    share = -(-(first + Box.whole(spec.local_shape(Mesh({"tensor": tensor}))).size) // replicas)
    listed, stripes = saved(spec, tensor, replicas, share, first)
    found = [each for stripe in stripes for each in stripe.overlapping(wanted)]
    assert sorted(found) == sorted((rank, box) for rank, box in listed if box.overlap(wanted).size)


def test_it_does_not_grow_with_the_replicas():
    for tp_dim in (0, 1):
        spec = ParamSpec("w", (200, 600), {"tensor": tp_dim}, 1, 0, True)
        for replicas in (7, 64, 333):
            assert len(saved(spec, 3, replicas, -(-40_000 // replicas), 0)[1]) == 3
