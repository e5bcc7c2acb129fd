import pytest
import torch

from maskwork.config import ObjectiveConfig
from maskwork.config.phases import phases_of
from maskwork.distributed.devices import tf32_products
from maskwork.errors import UserError
from maskwork.planning.embedders import as_embedder
from maskwork.planning.facts import Devices
from maskwork.planning.recipe import Recipe
from maskwork.planning.run_plan import RowLengths, plan_run
from tests.config.test_presets import resolved
from tests.ranks import launch
from tests.simulated_cuda import SimulatedGpu

GIB = 2**30


def choose_micro_size(config, replicas, free=None):
    devices = Devices(ranks=replicas * config.parallel.pipeline, type="cuda" if free else "cpu", free_gpu_memory=free)
    return plan_run(Recipe(phases_of(config)), devices).phases[0].micro_size


def test_a_gpu_takes_as_many_rows_as_fit():
    config = resolved("t5-large")
    sizes = [choose_micro_size(config, 8, gib * GIB) for gib in (1, 24, 40, 80, 2000)]
    assert sizes == sorted(set(sizes)) and (sizes[0], sizes[-1]) == (1, 256)
    assert choose_micro_size(resolved("t5-large", "parallel.recompute=true"), 8, 40 * GIB) > sizes[2]


def test_a_gpu_takes_fewer_pairs_than_fit_if_their_lengths_differ():
    def planned(mean, *settings):
        config = resolved("bert-base", "batch.global_size=256", *settings)
        config = config.changed(objective=ObjectiveConfig(name="contrastive"), train={"precision": "bf16"})
        devices = Devices(ranks=1, type="cuda", free_gpu_memory=78 * GIB)
        phase = plan_run(Recipe(phases_of(as_embedder(config))), devices, [RowLengths(512, mean)]).phases[0]
        return phase.micro_size, phase.graphs

    size, graphs = planned(100)
    assert 8 <= size <= 64 and graphs
    assert planned(100, "train.graphs=off")[0] > size, "the host launches each micro-batch's kernels"
    assert planned(500) == planned(100, "batch.micro_size=256") == (256, False)


def test_a_pipeline_keeps_four_micro_batches_a_stage():
    assert choose_micro_size(resolved("t5-base", "parallel.pipeline=4"), 8, 80 * GIB) == 256 // 16


def test_a_cpu_takes_few_rows_and_a_given_size_is_kept():
    assert choose_micro_size(resolved("bert-base"), 2) == 8
    assert choose_micro_size(resolved("bert-base", "batch.micro_size=2"), 2, 80 * GIB) == 2


@pytest.mark.parametrize(
    ("settings", "advice"), [("llama-8b", "It fits on 8 such GPUs"), ("llama-8b parallel.zero=1", "More GPUs will not")]
)
def test_too_few_gpus_are_refused_before_the_text_is_prepared(settings, advice, text_file, tmp_path):
    ended = launch("train", *settings.split(), f"data.train={text_file}", f"out={tmp_path}/run", gpu=SimulatedGpu())
    assert ended.status == 2 and advice in ended.err and "maskwork plan --devices 1" in ended.err
    assert not (tmp_path / "run/data").exists()


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_is_as_set_during_a_run_and_no_longer(allowed):
    def state():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = state()
    with tf32_products(torch.device("cuda"), allowed):
        assert state() == (allowed, allowed)
    assert state() == before
    with pytest.raises(UserError, match="is for GPUs"), tf32_products(torch.device("cpu"), True):
        pass
