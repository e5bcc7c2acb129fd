"""Experts that are spread over ranks: each layout against one process, with dropout and clipping on."""

import functools
import json

import pytest
import torch
import torch.distributed as dist

from maskwork.distributed.context import init_distributed
from maskwork.model_parallel.expert_parallel import ExpertExchange
from maskwork.models.layers.experts.router import Router
from tests.corpus import tiny
from tests.embedders import contrastive, pairs, source, written
from tests.engine.test_frozen import PHASES
from tests.engine.test_layer_meter import EVERY, assert_same_figures
from tests.marks import exhaustive, slow
from tests.ranks import assert_same_run, history, launch
from tests.simulated_cuda import SimulatedGpu
from tests.tasks.support import labelled
from tests.training.test_resume import final_state
from tests.training.test_simulated_gpu import scaled_down

MODEL = ("model.experts=4", "model.expert_ffn=16", "model.dropout=0.1", "train.steps=10", "train.valid_every=5")
COUNTS = [
    [[2, 0, 1, 3], [1, 4, 0, 2]],
    [[3, 1, 0, 0], [2, 2, 0, 0]],  # The second rank's experts get nothing.
    [[0, 0, 0, 0], [1, 0, 0, 2]],  # The first rank has no token.
    [[0, 0, 0, 0], [0, 0, 0, 0]],
]


def route_tokens(rank):
    """Expert e multiplies by e + 1."""
    with init_distributed():
        exchange = ExpertExchange()
        exchange.group = dist.group.WORLD
        for counts in map(torch.tensor, COUNTS):
            factors = torch.arange(1, 5).repeat_interleave(counts[rank])[:, None]
            rows = (100 * rank + torch.arange(3.0 * len(factors))).view(len(factors), 3).requires_grad_()
            route = exchange.route(counts[rank])
            assert route.ends.tolist() == counts.sum(0).view(2, 2)[rank].cumsum(0).tolist()
            arrived = route.dispatch(rows)
            experts = 2 * rank + torch.bucketize(torch.arange(len(arrived)), route.ends, right=True)
            result = route.combine(arrived * (experts[:, None] + 1))
            result.backward(rows.detach())
            assert torch.equal(result, rows * factors) and torch.equal(rows.grad, result)


def test_each_row_meets_its_expert_and_comes_back_whatever_the_counts():
    launch(program=route_tokens, ranks=2).ok()


def assert_same_state(run, reference, tolerance):
    ours, expected = final_state(run), final_state(reference)
    assert ours.keys() == expected.keys()
    for name, values in expected.items():
        assert (ours[name] - values).double().norm() <= tolerance * values.double().norm(), name


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("llama", 2, "expert=2"),
        slow("modernbert", 4, "expert=2 recompute=true"),
        exhaustive("llama", 4, "expert=4 recompute=light"),
        slow("llama", 8, "expert=2 tensor=2 sequence=true pipeline=2"),
        exhaustive("modernbert", 8, "expert=2 tensor=2 context=2"),
    ],
)
def test_a_layout_matches_one_process(family, ranks, layout, corpus, trained, tmp_path):
    settings = (*(f"parallel.{each}" for each in layout.split()), "batch.micro_size=3")
    launch(*tiny(family, corpus, tmp_path, *MODEL, *settings), ranks=ranks).ok()
    assert_same_run(tmp_path, trained(family, *MODEL))
    assert_same_state(tmp_path, trained(family, *MODEL), 1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_interleaved_stages_match_one_process(corpus, trained, tmp_path):
    model, stages = (*MODEL, "model.layers=4"), ("parallel.pipeline=2", "parallel.interleave=2", "batch.micro_size=1")
    launch(*tiny("llama", corpus, tmp_path, *model, *stages, "parallel.expert=2"), ranks=8, before=scaled_down).ok()
    assert_same_run(tmp_path, trained("llama", *model))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_experts_long_rows_and_interleaving_go_together_and_resume_on_another_layout(corpus, trained, tmp_path):
    settings = (*MODEL, "model.layers=4", "model.router_z_loss=0.01", "optimizer.name=muon", EVERY)
    layouts = {
        5: (8, "expert=2", "context=2", "pipeline=2", "interleave=2", "recompute=true"),
        10: (4, "tensor=2", "sequence=true", "context=2"),
    }
    for stop, (ranks, *layout) in layouts.items():
        own = (*(f"parallel.{each}" for each in layout), "batch.micro_size=2", f"train.stop_at={stop}")
        launch(*tiny("llama", corpus, tmp_path, *settings, *own), ranks=ranks, before=scaled_down).ok()
    assert_same_run(tmp_path, trained("llama", *settings))
    assert_same_figures(tmp_path, trained("llama", *settings))


def collapse_the_routers(rank):
    """Every token then goes to the first two experts."""
    forward = Router.forward
    Router.forward = lambda self, x, ctx: forward(self, x * 0, ctx)


@pytest.mark.slow
def test_a_rank_whose_experts_get_no_token_keeps_step(corpus, tmp_path):
    short = (*MODEL, "model.layers=2", "train.steps=2", "train.valid_every=0", "parallel.recompute=true")
    for ranks in (1, 2):
        command = tiny("llama", corpus, tmp_path / str(ranks), *short, f"parallel.expert={ranks}")
        launch(*command, ranks=ranks, before=collapse_the_routers).ok()
    assert_same_run(tmp_path / "2", tmp_path / "1")
    assert set(history(tmp_path / "2")[-1]["experts_starved"].values()) == {0.5}


@pytest.mark.parametrize("optimizer", [slow("muon"), exhaustive("adafactor"), exhaustive("adamw_scaled")])
def test_a_run_goes_on_from_layout_to_layout(optimizer, corpus, trained, tmp_path):
    """Small buckets cut experts' matrices between replicas. The last layout shares out no expert."""
    settings = (*MODEL, f"optimizer.name={optimizer}", "optimizer.lr=0.01", "train.steps=6", "train.valid_every=0")
    layouts = {2: (4, "parallel.expert=2", "parallel.tensor=2"), 4: (6, "parallel.expert=2"), 6: (3, "parallel.zero=3")}
    for stop, (ranks, *layout) in layouts.items():
        command = tiny("llama", corpus, tmp_path, *settings, *layout, f"train.stop_at={stop}")
        launch(*command, ranks=ranks, before=scaled_down).ok()
    assert_same_run(tmp_path, trained("llama", *settings), 1e-3 if optimizer == "muon" else 1e-4)
    assert_same_state(tmp_path, trained("llama", *settings), 1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_experts_freeze_and_thaw_beside_a_stage_that_has_none(corpus, trained, tmp_path):
    settings = (*MODEL, *PHASES, "model.dense_layers=[0]", "monitoring.layers_every=1")
    layout = ("parallel.expert=2", "parallel.pipeline=2", "parallel.split=[blocks.1]", "batch.micro_size=3")
    launch(*tiny("llama", corpus, tmp_path, *settings, *layout), ranks=4).ok()
    assert_same_run(tmp_path, reference := trained("llama", *settings))
    assert_same_state(tmp_path, reference, 1e-3)
    for line, expected in zip(history(tmp_path), history(reference), strict=True):
        for field in ("layer_grad_norm", "layer_weight_norm"):
            assert line[field] == pytest.approx(expected[field], rel=1e-4)


@pytest.mark.parametrize(
    ("ranks", "settings", "tolerance"),
    [
        slow(4, "train.precision=bf16", 5e-2),
        exhaustive(8, "train.precision=fp32 parallel.tensor=2 parallel.pipeline=2 parallel.recompute=true", 1e-4),
    ],
)
def test_the_simulated_gpu_finds_no_fault(ranks, settings, tolerance, corpus, trained, tmp_path):
    short = (*MODEL, "train.steps=3", "train.valid_batches=1")
    command = tiny("llama", corpus, tmp_path, *short, "parallel.expert=2", "batch.micro_size=3", *settings.split())
    launch(*command, ranks=ranks, gpu=SimulatedGpu(), before=scaled_down).ok()
    assert_same_run(tmp_path, trained("llama", *short), tolerance)


@pytest.mark.slow
def test_fine_tuning_and_its_scores_take_equally_many_passes_on_all_ranks(trained, tmp_path):
    """The examples differ in length, and the held-out ones do not divide among the ranks."""
    train, held_out = labelled(tmp_path / "train.csv", 22), labelled(tmp_path / "held-out.csv", 7)
    command = ("finetune", "classify", trained("modernbert", *MODEL), "--train", train, "--valid", held_out)
    settings = ("batch.global_size=8", "batch.micro_size=2", "task.epochs=1", "monitoring.port=0")
    launch(*command, "--out", tmp_path / "one", *settings).ok()
    launch(*command, "--out", tmp_path / "two", *settings, "parallel.expert=2", ranks=2).ok()
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert history(tmp_path / "two")[-1]["scores"] == pytest.approx(history(tmp_path / "one")[-1]["scores"])


@pytest.mark.parametrize("step", [exhaustive("contrastive"), exhaustive("distillation")])
def test_steps_with_a_pass_beforehand_match_one_process(step, corpus, trained, tmp_path):
    """In distillation only the teacher has experts."""
    sources = [source(written(tmp_path / "pairs.jsonl", pairs(200)))]
    for ranks in (1, 2):
        out, settings = (
            tmp_path / str(ranks),
            (EVERY, "train.steps=4", "batch.micro_size=3", f"parallel.expert={ranks}"),
        )
        if step == "contrastive":
            command = contrastive("modernbert", sources, out, *MODEL, *settings)
        else:
            command = tiny("llama", corpus, out, f"teacher.model={trained('llama', *MODEL)}", *settings)
        launch(*command, ranks=ranks).ok()
    assert_same_run(tmp_path / "2", tmp_path / "1")
    assert_same_figures(tmp_path / "2", tmp_path / "1")
    assert all(history(tmp_path / "2")[-1]["layer_max_activation"].values())


def note_what_is_held(folder, rank):
    from maskwork.engine.engine import Engine

    close = Engine.close

    def noting(engine):
        params, (partition,) = engine.model.params, engine.partitions
        stacks = [params.by_name[name] for name, spec in params.specs.items() if spec.is_by_expert]
        held = {
            "weights": sum(each.numel() for each in stacks),
            "gradients": sum(each.main_grad.numel() for each in stacks),
            "state": sum(values.numel() for name, _, values in partition.pieces("exp_avg") if ".experts." in name),
        }
        (folder / f"{rank}.json").write_text(json.dumps(held))
        close(engine)

    Engine.close = noting


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_rank_holds_its_share_of_the_experts_and_of_their_state(corpus, tmp_path):
    command = tiny("llama", corpus, tmp_path / "run", *MODEL, "train.steps=1", "parallel.expert=2")
    launch(*command, ranks=4, before=functools.partial(note_what_is_held, tmp_path)).ok()
    whole = 3 * 4 * 3 * 16 * 32
    for rank in range(4):
        held = json.loads((tmp_path / f"{rank}.json").read_text())
        assert held == {"weights": whole / 2, "gradients": whole / 2, "state": whole / 4}
