"""Which device and which cores a rank takes."""

import os
from types import SimpleNamespace

import pytest
import torch

from maskwork.distributed import devices
from tests.corpus import tiny
from tests.ranks import assert_same_run, history, launch
from tests.simulated_cuda.gpu import SimulatedGpu


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 2), (2, 3)])
def test_more_ranks_than_gpus_are_refused_before_nccl_starts(gpus, ranks, corpus, tmp_path):
    ended = launch(*tiny("t5", corpus, tmp_path / "run"), ranks=ranks, gpu=SimulatedGpu(count=gpus))
    assert ended.status == 2
    assert ended.err.count(f"has {ranks} ranks on {gpus} GPU") == 1
    assert "train.device=cpu" in ended.err
    assert not (tmp_path / "run").exists()


def test_tasks_that_each_see_their_own_gpu_train_and_get_slurms_advice(corpus, tmp_path):
    command = tiny("gpt", corpus, tmp_path, "train.steps=1", "train.valid_every=0")
    ended = launch(*command, ranks=2, gpu=SimulatedGpu(count=1, shared=False), environment={"SLURM_JOB_ID": "7"}).ok()
    assert ended.err.count("--gpus-per-node") == 1


def test_a_gpus_number_need_not_be_the_rank_or_open_mpis_local_rank(corpus, tmp_path):
    command = tiny("gpt", corpus, tmp_path, "parallel.zero=3", "model.layers=1", "train.steps=1", "train.valid_every=0")
    environment = {"MASKWORK_FIRST_DEVICE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
    launch(*command, "batch.global_size=2", gpu=SimulatedGpu(), environment=environment).ok()
    assert len(history(tmp_path)) == 1


def set_tf32_as_transformers_does(rank):
    torch.backends.fp32_precision = "tf32"
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    with devices.tf32_products(torch.device("cuda"), allowed=False):
        assert (matmul.fp32_precision, conv.fp32_precision) == ("ieee", "ieee")
    assert (matmul.fp32_precision, conv.fp32_precision) == ("tf32", "tf32")


def test_a_run_overrides_the_callers_tf32_and_gives_it_back():
    launch(program=set_tf32_as_transformers_does).ok()


def show_one_gpu(rank):
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 1


def test_the_cpu_can_be_chosen_beside_a_gpu(corpus, trained, tmp_path):
    ended = launch(*tiny("gpt", corpus, tmp_path, "train.device=cpu"), ranks=2, before=show_one_gpu).ok()
    assert "on cpu" in ended.err
    assert_same_run(tmp_path, trained("gpt"))


def test_cuda_without_a_gpu_is_refused(corpus, tmp_path):
    ended = launch(*tiny("gpt", corpus, tmp_path, "train.device=cuda"), environment={"CUDA_VISIBLE_DEVICES": ""})
    assert ended.status == 2
    assert "finds no GPU" in ended.err


@pytest.mark.parametrize(("allowed", "bound_to"), [(range(64), {*range(16, 32), *range(48, 64)}), (range(8), None)])
def test_a_gpus_rank_takes_its_share_of_the_near_cores_unless_it_is_bound(allowed, bound_to, tmp_path, monkeypatch):
    (tmp_path / "0000:c1:00.0").mkdir()
    (tmp_path / "0000:c1:00.0" / "local_cpus").write_text("ffff0000,ffff0000\n")
    gpu, chosen = SimpleNamespace(pci_domain_id=0, pci_bus_id=0xC1, pci_device_id=0), {}
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: chosen.update(threads=count))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cores: chosen.update(cores=cores))
    devices.share_cores(torch.device("cuda", 5), local_ranks=8)
    assert chosen.get("cores") == bound_to
    assert chosen["threads"] == len(allowed) // 8
