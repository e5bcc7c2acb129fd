"""Before a save, ranks compare their copies of the weights. A flipped bit fails the run, and its rank is named."""

import functools
import re

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from maskwork.engine.copies import checksum
from tests.corpus import tiny
from tests.marks import exhaustive, slow
from tests.ranks import assert_same_run, launch
from tests.simulated_cuda import SimulatedGpu

INTEGERS = {2: torch.int16, 4: torch.int32}
MATRIX, NORM, TABLE = "blocks.0.attention.query.weight", "blocks.1.attention.norm.weight", "embedding.tokens"


def flip(values, index, bit=0):
    bits = values.detach().view(INTEGERS[values.itemsize])
    bits[index] ^= -(1 << bit) if bit == 8 * values.itemsize - 1 else 1 << bit


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), st.integers(1, 300), st.data())
def test_any_one_bit_changes_a_checksum(dtype, length, data):
    values = torch.randn(length, generator=torch.Generator().manual_seed(length)).to(dtype)
    before, cut = checksum(values), data.draw(st.integers(0, length))
    assert checksum(values[:cut]) + checksum(values[cut:]) == before
    flip(values, data.draw(st.integers(0, length - 1)), data.draw(st.integers(0, 8 * values.itemsize - 1)))
    assert checksum(values) != before


def flip_after_update_4(faulty, name, where, rank):
    """`where` is "master", "theirs" for a weight whose master another replica has, or "first"."""
    from maskwork.engine import patches
    from maskwork.engine.engine import Engine

    step = Engine.optimizer_step

    def corrupting(engine, lr, update, skip_above):
        result = step(engine, lr, update, skip_above)
        if update == 4 and rank == faulty:
            values, _ = patches.local_weights(engine.model.params.by_name[name], engine.mesh.gradients.index)
            partition = engine.partitions[0]
            own = [each for each in partition.fragments if each.spec.name == name]
            if where == "master":
                flip(partition.master, own[0].span.start)
            else:
                index = -1 if where == "theirs" and own and not own[0].start else 0
                assert where == "first" or not own or own[0].length < len(values)
                flip(values, index)
        return result

    Engine.optimizer_step = corrupting


def fail(corpus, out, ranks, settings, faulty, name, where, **options):
    """The ranks that the message names."""
    command = tiny("gpt", corpus, out, "checkpoint.every=2", *settings.split())
    before = functools.partial(flip_after_update_4, faulty, name, where)
    ended = launch(*command, ranks=ranks, before=before, **options)
    assert ended.status == 4, ended.err
    message = next(line for line in ended.err.splitlines() if "corrupted" in line)
    assert name in message and "The run can resume from step 2." in message
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-00000002"]
    return [int(rank) for rank in re.findall(r"rank (\d+) on", message)]


def test_of_two_replicas_the_one_with_a_flipped_bit_is_named_and_the_run_resumes(corpus, trained, tmp_path):
    assert fail(corpus, tmp_path, 2, "", 1, TABLE, "theirs") == [1]
    launch(*tiny("gpt", corpus, tmp_path), ranks=2).ok()
    assert_same_run(tmp_path, trained("gpt"))


@pytest.mark.parametrize(
    ("ranks", "settings", "faulty", "name", "where", "named"),
    [
        slow(3, "train.precision=bf16", 0, TABLE, "theirs", [0]),
        slow(2, "parallel.zero=3 train.precision=bf16", 1, MATRIX, "first", [1]),
        slow(2, "parallel.pipeline=2", 1, TABLE, "first", [1]),
        exhaustive(2, "parallel.context=2", 0, MATRIX, "theirs", [0]),
        exhaustive(2, "parallel.tensor=2", 1, NORM, "first", [1]),
        exhaustive(1, "", 0, NORM, "master", [0]),
        # The last bit of a master weight does not show in bf16, so only a tensor peer's master can tell.
        slow(2, "parallel.tensor=2 train.precision=bf16", 1, NORM, "master", [0, 1]),
        exhaustive(4, "parallel.tensor=4 train.precision=bf16", 2, NORM, "master", [2]),
        exhaustive(2, "train.only=matrices", 1, NORM, "first", [0, 1]),
        exhaustive(3, "train.only=matrices", 1, NORM, "first", [1]),
    ],
)
def test_each_kind_of_copy_is_compared(ranks, settings, faulty, name, where, named, corpus, tmp_path):
    assert fail(corpus, tmp_path, ranks, settings, faulty, name, where) == named


@pytest.mark.slow
def test_the_checksums_are_computed_on_the_simulated_gpu(corpus, tmp_path):
    assert fail(corpus, tmp_path, 2, "train.valid_every=0", 0, MATRIX, "theirs", gpu=SimulatedGpu()) == [0]


def round_differently(rank):
    """As a GPU's atomic sums may: each rank's gradient of the table of positions has other last bits."""
    from maskwork.engine.engine import Engine

    load = Engine.load_weights

    def with_noise(engine, source):
        engine.model.params.by_name["embedding.positions"].register_hook(lambda grad: grad * (1 + 1e-5 * rank))
        load(engine, source)

    Engine.load_weights = with_noise


@pytest.mark.parametrize("zero", [slow(1), exhaustive(2)])
def test_rounding_does_not_part_the_copies_of_tensor_peers(zero, corpus, tmp_path):
    command = tiny("gpt", corpus, tmp_path, "parallel.tensor=2", f"parallel.zero={zero}")
    launch(*command, ranks=2, before=round_differently).ok()


def round_by_group(rank):
    """As NCCL may: each group of over two ranks sums in an order of its own. All its ranks get the same result."""
    all_reduce = dist.all_reduce

    def rounding(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if group is not None and group.size() > 2 and op == dist.ReduceOp.SUM and tensor.dtype == torch.float32:
            tensor.detach().mul_(1 + 1e-6 * dist.get_global_rank(group, 0))
        return all_reduce(tensor, op, group, async_op)

    dist.all_reduce = rounding


@pytest.mark.parametrize("offload", [slow(False), exhaustive(True)])
def test_rounding_does_not_part_the_copies_of_tied_tensors(offload, corpus, tmp_path):
    """All three stages hold the encoder's table of positions, and two hold the embedding."""
    layout = ("parallel.pipeline=3", "parallel.split=[encoder.1, encoder.2]", f"parallel.offload={offload}")
    short = ("model.layers=3", "train.steps=3", "train.valid_every=0")
    launch(*tiny("t5", corpus, tmp_path, *layout, *short), ranks=6, before=round_by_group).ok()
