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


TUNED = "parallel.deepspeed.zero_optimization."


@pytest.mark.parametrize(
    ("content", "overrides", "expected", "logged"),
    [
        ({"zero_optimization": {"stage": 2, "round_robin_gradients": True}}, [], {"parallel.zero": 2}, "round_robin"),
        (
            {
                "zero_optimization": {
                    "max_reuse_distance": 0,
                    "sub_group_size": 0,
                    "gather_16bit_weights_on_model_save": 1,
                }
            },
            [],
            {f"{TUNED}stage3_max_reuse_distance": 0, f"{TUNED}sub_group_size": 0},
            "gather_16bit",
        ),
        (
            {"zero_optimization": {"stage": 0, "offload_optimizer": {"device": "cpu"}}},
            [],
            {"parallel.zero": 1},
            "stage 0",
        ),
        ({"zero_optimization": True, "_comment": {"enabled": True}}, [], {"parallel.zero": 1}, "_comment"),
        (
            {"zero_optimization": {"stage": "2", "offload_param": {"device": "cpu"}}},
            [],
            {"parallel.zero": 2},
            "offload_param",
        ),
        (
            {"zero_optimization": {"cpu_offload": True, "contigious_gradients": True}},
            [],
            {"parallel.offload": True},
            "contig",
        ),
        (
            {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}},
            [],
            {"parallel.offload": True},
            "host memory",
        ),
        ({"zero_optimization": {"overlap_comm": True}}, ["parallel.pipeline=2"], {}, "overlap_comm"),
        ({"tensor_parallel": {"autotp_size": 2, "tp_overlap_comm": True}}, [], {"parallel.tensor": 2}, "tp_overlap"),
        ({"tensor_parallel": {"autotp_size": 0}}, [], {}, "autotp_size"),
        ({"compile": {"deepcompile": True}, "prescale_gradients": True, "our_team": "nlp"}, [], {}, "our_team"),
        (
            {"comms_config": {"enabled": True}, "monitor_config": {"wandb": {"enabled": True}}},
            [],
            {},
            "monitoring.wandb",
        ),
        ({"activation_checkpointing": {"partition_activations": True}}, [], {}, "parallel.recompute"),
        ({"fp16": {"enabled": "auto", "loss_scale": 128}, "communication_data_type": "fp16"}, [], {}, "loss_scale"),
        (
            {"bf16": {"enabled": "true"}, "data_types": {"grad_accum_dtype": "bf16"}},
            [],
            {"train.precision": "bf16"},
            "accum",
        ),
        (
            {
                "torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"},
                "bf16": {"enabled": False},
                "dump_state": 1,
            },
            [],
            {"train.precision": "bf16"},
            "dump_state",
        ),
        (
            {"optimizer": {"type": "ADAMW", "params": {"lr": 1e-3}}, "scheduler": {"params": {"warmup_max_lr": 3e-5}}},
            [],
            {"optimizer.name": "adamw", "optimizer.lr": 3e-5},
            "optimizer.params.lr",
        ),
        (
            {"data_efficiency": {"enabled": False, "data_sampling": {"enabled": True}}, "steps_per_print": 1},
            [],
            {},
            "print",
        ),
    ],
)
def test_what_does_not_change_the_training_is_followed_or_logged(content, overrides, expected, logged, tmp_path):
    file = DeepSpeedFile(
        written(tmp_path, content), read_settings({}, overrides), read_settings("bert-base", overrides), 8
    )
    assert file.settings == expected and logged in " ".join([*file.without_effect, *file.warnings])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_have_comments_and_come_from_windows(encoding, tmp_path):
    text = '{\r\n  // Größe\r\n  "train_batch_size": 8,  # rows\r\n  "gradient_clipping": 5e-1,\r\n}\r\n'
    (tmp_path / "ds.json").write_bytes(text.encode(encoding))
    assert DeepSpeedFile(tmp_path / "ds.json", {}, {}, 1).settings == {"batch.global_size": 8, "optimizer.clip": 0.5}


def test_every_key_of_deepspeeds_schema_is_taken_under_each_of_its_names(tmp_path):
    """With its default, and for a switch with the other value too. Only those that change the training are refused."""
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero import config, offload_config

    sections = {
        "zero_optimization": config.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": offload_config.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        "bf16": DeepSpeedBF16Config,
        "fp16": DeepSpeedFP16Config,
    }
    refused = set()
    for section, schema in sections.items():
        for name, field in schema.model_fields.items():
            default = field.default if isinstance(field.default, bool | int | float | str) else None
            for value in (True, False) if isinstance(default, bool) else (default,):
                try:
                    by_name = [
                        translated(tmp_path, {f"{section}.{each}": value}) for each in (name, field.alias or name)
                    ]
                    assert by_name[0] == by_name[1], name
                except UserError:
                    refused.add(name)
    assert refused == {
        *(f"zero_quantized_{what}" for what in ("weights", "nontrainable_weights", "gradients")),
        *("fp16_master_weights_and_grads", "bf16_master_weights_and_grads", "bf16_optimizer_states"),
    }


@pytest.mark.parametrize("layout", ["parallel.tensor=2", "parallel.context=2 parallel.expert=2"])
@pytest.mark.parametrize("left_out", [None, "train_batch_size", "train_micro_batch_size_per_gpu"])
def test_batch_sizes_are_those_that_deepspeed_would_take(left_out, layout, tmp_path):
    from deepspeed.runtime.config import DeepSpeedConfig

    content = {"train_batch_size": 60, "train_micro_batch_size_per_gpu": 5, "gradient_accumulation_steps": 3}
    content.pop(left_out, None)
    theirs = DeepSpeedConfig.__new__(DeepSpeedConfig)
    vars(theirs).update({left_out or "unused": None}, **content, world_size=4)
    theirs._set_batch_related_parameters()
    assert translated(tmp_path, content, *layout.split()) == {
        "batch.global_size": theirs.train_batch_size,
        "batch.micro_size": theirs.train_micro_batch_size_per_gpu,
    }


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, ["parallel.zero=2"], "stage sets parallel.zero=3, against 2 from your"),
        ({"bf16": {"enabled": False}}, ["train.precision=bf16"], "bf16.enabled sets train.precision"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, [], "from fp16.enabled"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, [], "reduce_bucket_size must be a whole number"),
        ({"zero_optimisation": {"stage": 2}}, [], "Did you mean 'zero_optimization.stage'"),
        ({"optimizer": {"type": "OneBitAdam"}, "amp": {"enabled": True}}, [], "OneBitAdam.*\n.*amp.enabled is true"),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, [], "fp16.loss_scale is 128"),
        ({"train_batch_size": 64, "gradient_accumulation_steps": 3}, [], "gradient_accumulation_steps is 3"),
        ({"gradient_cliping": 1, "fp16": {"enabled": True}}, [], "Did you mean 'gradient_clipping'"),
        ({"optimizer": {"type": "Lamb"}}, [], 'optimizer.type is "Lamb"'),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, [], "bias_correction is false"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1.0}}}, [], "max_grad_norm .* gradient_clipping"),
        ({"optimizer": {"params": {"adam_w_mode": False, "weight_decay": 0.1}}}, [], "always decoupled"),
        ({"optimizer": {"params": {"momentum": 0.9}}}, [], "optimizer.params.momentum is 0.9"),
        ({"scheduler": {"type": "OneCycle"}}, [], 'scheduler.type is "OneCycle"'),
        ({"sparse_attention": {"mode": "fixed"}}, [], "sparse_attention.mode"),
        ({"progressive_layer_drop": {"enabled": True}}, [], "would change the training"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, [], "would change the losses"),
        ({"fp16": {"enabled": True, "min_loss_scale": 1e-10}}, [], "min_loss_scale must be a whole number"),
        ({"zero_optimization": {"max_reuse_distance": 1, "stage3_max_reuse_distance": 2}}, [], "under two names"),
        ({"tensor_parallel": {"autotp_size": 4}}, ["parallel.tensor=2"], "sets parallel.tensor=4, against 2"),
        ({"hidden_size": 768, "model_type": "bert"}, [], "None of its keys is DeepSpeed's"),
        ('{"train_batch_size": 8', [], "Cannot read the DeepSpeed configuration"),
        ({"train_batch_size": [1]}, [], "train_batch_size sets batch.global_size"),
        ('{"gradient_clipping": 1, "gradient_clipping": 2}', [], "'gradient_clipping' is set twice"),
    ],
)
def test_a_conflict_or_a_key_that_cannot_work_is_refused_by_name(content, overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        translated(tmp_path, content, *overrides)


def test_tuning_that_the_layout_rules_out_is_refused_before_the_start(corpus, tmp_path, cli):
    tuning = "parallel.deepspeed={zero_optimization.overlap_comm: true}"
    ended = cli(*tiny("gpt", corpus, tmp_path / "run", "parallel.pipeline=2", tuning))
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
        ({"stage": 0, "round_robin_gradients": True}, None),
        ({"stage": 3, "sub_group_size": 0, "max_live_parameters": 0, "max_reuse_distance": 0}, None),
        (ZERO[3] | SMALL, SimulatedGpu(bf16=False)),
    ],
)
def test_no_tuning_key_changes_the_losses(zero, gpu, corpus, trained, tmp_path):
    file, short = written(tmp_path, {"zero_optimization": zero}), ("train.steps=3", "train.valid_batches=1")
    command = tiny("gpt", corpus, tmp_path / "run", *short, "batch.micro_size=3")
    launch(*command, "--deepspeed_config", file, ranks=2, gpu=gpu).ok()
    assert_same_run(tmp_path / "run", trained("gpt", *short))
