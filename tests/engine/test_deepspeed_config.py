"""`--deepspeed_config`: what a file stands for, what is refused, and that stock files give the run of their keys."""

import json
import sys

import pytest

from maskwork.config import read_settings
from maskwork.errors import UserError
from maskwork.launcher.deepspeed_file import DeepSpeedFile
from tests.corpus import tiny
from tests.launcher.test_launchers import prefix, started, succeeds
from tests.ranks import assert_same_run, launch
from tests.simulated_cuda import SimulatedGpu

# The kind of file that is written for transformers' Trainer.
COMMON = {
    "fp16": {
        "enabled": "auto",
        "loss_scale": 0,
        "loss_scale_window": 1000,
        "initial_scale_power": 16,
        "hysteresis": 2,
        "min_loss_scale": 1,
    },
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto"),
    },
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
    "gradient_clipping": "auto",
    "steps_per_print": 2000,
    "wall_clock_breakdown": False,
}
ON_HOST = {"device": "cpu", "pin_memory": True}
ZERO = {
    2: {
        "stage": 2,
        "offload_optimizer": ON_HOST,
        "allgather_partitions": True,
        "allgather_bucket_size": 2e8,
        "overlap_comm": True,
        "reduce_scatter": True,
        "reduce_bucket_size": 2e8,
        "contiguous_gradients": True,
    },
    3: {
        "stage": 3,
        "offload_optimizer": ON_HOST,
        "offload_param": ON_HOST,
        "overlap_comm": True,
        "contiguous_gradients": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
CONSTANT = "optimizer.schedule=constant"


def written(folder, content):
    (folder / "ds.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / "ds.json"


def translated(folder, content, *overrides, ranks=8):
    own, merged = read_settings({}, overrides), read_settings("bert-base", overrides)
    return DeepSpeedFile(written(folder, content), own, merged, ranks).settings


@pytest.mark.parametrize(
    ("content", "overrides", "expected"),
    [
        ({"train_batch_size": "auto", "bf16": {"enabled": "auto"}}, ["batch.global_size=8"], {}),
        ({"train_batch_size": 1000}, ["batch.global_size=1k"], {"batch.global_size": 1000}),
        ({"fp16": {"enabled": True}}, [], {"train.precision": "fp16"}),
        ({"bfloat16": {"enabled": False}}, [], {"train.precision": "fp32"}),
        ({"fp16": {"enabled": False, "loss_scale": 128}, "amp": {"enabled": False, "opt_level": "O1"}}, [], {}),
        ({"gradient_clipping": 0}, [], {"optimizer.clip": 0}),
        ({"zero_optimization": {"offload_optimizer": {"device": "none"}}}, [], {"parallel.offload": False}),
        ({"communication_data_type": "bf16"}, [], {"parallel.reduce_in_fp32": False}),
        (
            {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 90, "warmup_num_steps": 9}}},
            [],
            {"optimizer.schedule": "linear", "optimizer.end_step": 90, "optimizer.warmup": 9},
        ),
    ],
)
def test_keys_become_settings_and_override_a_preset(content, overrides, expected, tmp_path):
    assert translated(tmp_path, content, *overrides) == expected


@pytest.mark.parametrize("left_out", [None, "train_batch_size", "train_micro_batch_size_per_gpu"])
def test_batch_sizes_are_those_that_deepspeed_would_take(left_out, tmp_path):
    from deepspeed.runtime.config import DeepSpeedConfig

    content = {"train_batch_size": 60, "train_micro_batch_size_per_gpu": 5, "gradient_accumulation_steps": 3}
    content.pop(left_out, None)
    theirs = DeepSpeedConfig.__new__(DeepSpeedConfig)
    vars(theirs).update({left_out or "unused": None}, **content, world_size=4)
    theirs._set_batch_related_parameters()
    assert translated(tmp_path, content, "parallel.tensor=2") == {
        "batch.global_size": theirs.train_batch_size,
        "batch.micro_size": theirs.train_micro_batch_size_per_gpu,
    }


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, ["parallel.zero=2"], "stage sets parallel.zero=3, against 2 from your"),
        ({"bf16": {"enabled": False}}, ["train.precision=bf16"], "bf16.enabled sets train.precision"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, [], "from fp16.enabled"),
        ({"zero_optimization": {"stage": 0}}, [], "zero_optimization.stage sets parallel.zero: input should be 1"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, [], 'offload_optimizer.device is "nvme"'),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, [], "offload_param.device must be cpu or none"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, [], "reduce_bucket_size must be a whole number"),
        ({"zero_optimisation": {"stage": 2}}, [], "Did you mean 'zero_optimization.stage'"),
        ({"optimizer": {"type": "OneBitAdam"}, "amp": {"enabled": True}}, [], "OneBitAdam.*\n.*amp.enabled is true"),
        ({"zero_optimization": {"round_robin_gradients": True}}, [], "round_robin_gradients is true"),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, [], "fp16.loss_scale is 128"),
        ({"activation_checkpointing": {"partition_activations": True}}, [], "parallel.recompute"),
        ({"train_batch_size": 64, "gradient_accumulation_steps": 3}, [], "gradient_accumulation_steps is 3"),
        ({"train_batch_size": [1]}, [], "train_batch_size sets batch.global_size"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', [], "'gradient_clipping' is set twice"),
        ('{"train_batch_size": 8,}', [], "Cannot read the DeepSpeed configuration"),
    ],
)
def test_a_conflict_or_a_key_that_cannot_work_is_refused_by_name(content, overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        translated(tmp_path, content, *overrides)


def test_tuning_that_the_layout_rules_out_is_refused_before_the_start(corpus, tmp_path, cli):
    file = written(tmp_path, {"zero_optimization": {"stage": 1, "overlap_comm": True}})
    ended = cli(*tiny("gpt", corpus, tmp_path / "run", "parallel.pipeline=2"), "--deepspeed_config", file)
    assert ended.status == 2 and "overlap_comm cannot work" in ended.err and not (tmp_path / "run").exists()


def tell_what_deepspeed_took(rank):
    import deepspeed

    initialize = deepspeed.initialize

    def telling(**arguments):
        made = initialize(**arguments)
        zero = made[0]._config.zero_config
        print("Took", int(zero.stage), zero.max_reuse_distance, zero.offload_param.device, file=sys.stderr)
        return made

    deepspeed.initialize = telling


def test_tuning_reaches_deepspeed_and_the_run_resumes_without_the_file(corpus, trained, tmp_path):
    file, run = written(tmp_path, COMMON | {"zero_optimization": ZERO[3]}), tmp_path / "run"
    first = launch(*tiny("gpt", corpus, run, "train.stop_at=3"), "--deepspeed_config", file, ranks=2).ok()
    assert first.err.count("parallel.zero=3") == 1 and "steps_per_print" in first.err
    file.unlink()
    second = launch("train", run / "config.yaml", "train.stop_at=null", before=tell_what_deepspeed_took).ok()
    assert "Took 3 1000000000 cpu" in second.err
    assert_same_run(run, trained("gpt", CONSTANT))


@pytest.mark.slow
def test_a_stock_file_under_deepspeed_gives_the_run_of_its_keys(corpus, tmp_path):
    file = written(tmp_path, COMMON | {"zero_optimization": ZERO[2]})
    with started(*prefix("deepspeed"), *tiny("gpt", corpus, tmp_path / "run"), "--deepspeed_config", file) as process:
        assert "x data 2, ZeRO-2" in succeeds(process)
    keys = (CONSTANT, "optimizer.name=adamw", "parallel.zero=2", "parallel.offload=true")
    launch(*tiny("gpt", corpus, tmp_path / "keys", *keys), ranks=2).ok()
    assert_same_run(tmp_path / "run", tmp_path / "keys", 1e-6)


SMALL = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "sub_group_size"), 3000)
SWITCHES = ("overlap_comm", "reduce_scatter", "allgather_partitions", "use_multi_rank_bucket_allreduce")
TURNED = SMALL | dict.fromkeys((*SWITCHES, "contiguous_gradients"), False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zero", "gpu"),
    [
        (TURNED | {"stage": 1}, None),
        (TURNED | {"stage": 2}, None),
        (TURNED | {"stage": 3, "stage3_param_persistence_threshold": 1000, "stage3_max_live_parameters": 0}, None),
        (ZERO[3] | SMALL, SimulatedGpu(bf16=False)),
    ],
)
def test_no_tuning_key_changes_the_losses(zero, gpu, corpus, trained, tmp_path):
    file, short = written(tmp_path, {"zero_optimization": zero}), ("train.steps=3", "train.valid_batches=1")
    command = tiny("gpt", corpus, tmp_path / "run", *short, "batch.micro_size=3")
    launch(*command, "--deepspeed_config", file, ranks=2, gpu=gpu).ok()
    assert_same_run(tmp_path / "run", trained("gpt", *short))
