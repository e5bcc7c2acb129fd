"""Context parallelism against one process, with dropout and clipping on. No group divides the rows' 21 tokens."""

import itertools

import pytest
import torch
import torch.distributed as dist

from maskwork.collation import collate
from maskwork.model_parallel.context_parallel import ContextParallel
from maskwork.models import ForwardContext
from tests.corpus import tiny
from tests.marks import exhaustive, slow
from tests.models.support import loaded, random_model
from tests.objectives.support import choices, example_of
from tests.ranks import assert_same_run, history, launch
from tests.simulated_cuda import TRAINING_SECTIONS, SimulatedGpu
from tests.tasks.support import finetune, labelled, questions
from tests.training.test_resume import final_state
from tests.training.test_rotary_families import SHAPES
from tests.training.test_simulated_gpu import SHORT, TOLERANCE, scaled_down

TEN = ("train.steps=10",)
DROPOUT = ("model.dropout=0.1",)
SETTINGS = {
    # Three heads to a key-value head: two peers each need one twice.
    "llama": (*SHAPES["llama"], "model.width=48"),
    "modernbert": SHAPES["modernbert"],
    "gemma": (*DROPOUT, "model.family=gemma", "model.window=5", "model.kv_heads=2"),
    "xlnet": (),
    "xlnet without memory": ("model.memory=0",),
    "t5": (),
    "t5 ul2": ("model.version=1.1", "objective.name=ul2"),
    "bert": ("objective.next_sentence=true",),
    "bert roberta": ("model.padding_id=0",),
    "unilm": (),
    "gpt": ("optimizer.label_smoothing=0.1", "optimizer.z_loss=0.01"),
    "modernbert diffusion": (*DROPOUT, "objective.name=masked_diffusion"),
    "llama experts": (*DROPOUT, "model.experts=4", "model.router_z_loss=0.01"),
    "llama blocks": (*DROPOUT, "objective.name=block_diffusion"),
    "unilm pseudo": ("objective.name=pseudo_masked_lm",),
    "gpt mixing": ("model.family=tests.model_parallel.mixing:MIXING",),
    "bert penalised": ("step.name=tests.steps.penalised:Penalised", "step.layer=blocks.2"),
    "xlnet penalised": ("step.name=tests.steps.penalised:Penalised", "step.layer=blocks.1"),
    "gpt imitating": ("step.name=tests.steps.imitating:Imitating",),
}


def family_and_settings(case):
    family = case.split()[0]
    return "llama" if family == "gemma" else family, *SETTINGS[case]


def on_layout(layout):
    return [f"batch.{each}" if "micro" in each else f"parallel.{each}" for each in layout.split()]


def assert_same_reports(run, reference):
    assert_same_run(run, reference)
    for line, expected in zip(history(run), history(reference), strict=True):
        for key in (key for key in expected if "loss" in key or "expert" in key):
            assert line[key] == pytest.approx(expected[key], rel=1e-4), key


def exchange_and_compare(rank):
    dist.init_process_group("gloo")
    cp = ContextParallel(rank, 3, dist.group.WORLD)
    for rows, length in itertools.product((1, 2), (1, 4, 6)):
        torch.manual_seed(length)
        wholes = [torch.randn(rows, length, channels, requires_grad=True) for channels in (6, 3)]
        weights = torch.randn(rows, length, 9)
        shares = [cp.share(x) for x in wholes]
        parts = cp.to_heads(shares, length)
        torch.testing.assert_close(list(parts), [x.chunk(3, 2)[rank] for x in wholes], rtol=0, atol=0)
        back = [cp.to_share(part) for part in parts]
        torch.testing.assert_close(back, shares, rtol=0, atol=0)
        (cp.gather(torch.cat(back, 2), length) * weights * (rank + 1)).sum().backward()
        grad = torch.cat([x.grad for x in wholes], 2)
        dist.all_reduce(grad)
        torch.testing.assert_close(grad, weights * (1 + 2 + 3))


def test_the_collectives_move_slices_and_sum_the_ranks_gradients():
    launch(ranks=3, program=exchange_and_compare).ok()


class WithoutPeers(ContextParallel):
    """It receives what it sends, so only the sizes are right."""

    def _exchanged(self, by_rank):
        return by_rank.clone(memory_format=torch.contiguous_format)


def bytes_kept_for_the_backward_pass(model, batch, cp):
    kept = {}

    def note(x):
        if not isinstance(x, torch.nn.Parameter):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x.detach()

    memory = model.empty_memory(range(1), torch.device("cpu"), torch.float32, cp)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(ForwardContext(batch, training=True, dropout=0.1, memory=memory, cp=cp))
    return sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize("family", ["xlnet", "t5", "bert", "gpt", "modernbert", "llama"])
def test_a_rank_of_four_keeps_little_more_than_a_quarter_of_the_activations(family):
    model = loaded(random_model(family, length=256, layers=6, ffn=128, vocab_size=4000))
    batch = collate([example_of(choices(family, 256)[0].objective, 256)[1]], 0)
    alone, shared = (bytes_kept_for_the_backward_pass(model, batch, WithoutPeers(size=size)) for size in (1, 4))
    assert 0.25 <= shared / alone < 0.3


@pytest.mark.parametrize(
    ("case", "ranks", "layout"),
    [
        ("llama", 2, "context=2 micro_size=1"),
        ("t5", 2, "context=2"),
        slow("xlnet", 8, "context=2 tensor=2 sequence=true pipeline=2 micro_size=3"),
        slow("t5 ul2", 4, "context=2 pipeline=2 split=[decoder.0] recompute=true"),
        slow("bert", 4, "context=2 zero=3 micro_size=3"),
        slow("modernbert", 4, "context=4 recompute=light"),
        slow("gpt mixing", 4, "context=2 tensor=2 sequence=true"),
        slow("bert penalised", 2, "context=2"),
        slow("gpt imitating", 2, "context=2 zero=2"),
        exhaustive("llama", 6, "context=3 tensor=2 sequence=true recompute=true"),
        exhaustive("llama", 8, "context=2 pipeline=2 micro_size=3"),
        exhaustive("t5", 8, "context=2 tensor=2 sequence=true zero=3 micro_size=3"),
        exhaustive("xlnet", 4, "context=4 zero=3 recompute=true micro_size=6"),
        exhaustive("bert roberta", 4, "context=2 pipeline=2 split=[blocks.2.feed_forward]"),
        slow("llama experts", 2, "context=2 micro_size=4"),
        exhaustive("llama blocks", 2, "context=2"),
        exhaustive("unilm pseudo", 2, "context=2"),
        exhaustive("unilm", 2, "context=2 offload=true"),
        *(
            exhaustive(case, 2, "context=2")
            for case in ("gemma", "gpt", "xlnet without memory", "modernbert diffusion", "xlnet penalised")
        ),
    ],
)
def test_a_layout_matches_one_process(case, ranks, layout, corpus, trained, tmp_path):
    family, *settings = *family_and_settings(case), *TEN
    launch(*tiny(family, corpus, tmp_path, *settings, *on_layout(layout)), ranks=ranks).ok()
    assert_same_reports(tmp_path, trained(family, *settings))


@pytest.mark.parametrize(
    ("memory", "layouts"),
    [
        (15, [(2, "context=2"), (1, "context=1"), (2, "context=2 micro_size=4")]),
        # One peer's share of the memory is all padding.
        exhaustive(5, [(4, "context=4"), (4, "context=2 zero=2"), (2, "context=1 tensor=2")]),
    ],
)
def test_xlnets_memory_resumes_on_another_layout(memory, layouts, corpus, trained, tmp_path):
    setting = f"model.memory={memory}"
    for stop, (ranks, layout) in zip((2, 4, 6), layouts, strict=True):
        launch(*tiny("xlnet", corpus, tmp_path, setting, *on_layout(layout), f"train.stop_at={stop}"), ranks=ranks).ok()
    reference = trained("xlnet", setting)
    assert_same_reports(tmp_path, reference)
    torch.testing.assert_close(final_state(tmp_path), final_state(reference), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("task", "family", "ranks", "layout"),
    [
        slow("classify", "modernbert", 2, "context=2"),
        exhaustive("classify", "bert", 4, "context=2 pipeline=2"),
        exhaustive("classify", "t5", 2, "context=2"),
        exhaustive("qa", "xlnet", 2, "context=2 zero=3"),
    ],
)
def test_heads_that_pool_or_read_one_token_are_fine_tuned_alike(task, family, ranks, layout, trained, tmp_path):
    examples = labelled(tmp_path / "a.csv", 19) if task == "classify" else questions(tmp_path / "a.json", 9)
    settings = (*DROPOUT, "train.steps=6", "train.valid_every=6", "optimizer.eps=1e-4", "data.seq_len=32")
    files = (task, trained(*family_and_settings(family), *TEN), examples, examples)
    one = finetune(*files, tmp_path / "one", *settings)
    many = finetune(*files, tmp_path / "many", *settings, *on_layout(layout), ranks=ranks)
    assert_same_run(tmp_path / "many", tmp_path / "one")
    assert many["last_scores"] == pytest.approx(one["last_scores"])


@pytest.mark.parametrize(
    ("case", "ranks", "layout", "precision", "exchanges"),
    [
        # Two for each of three attentions, two for the gather of targets, and forward one for the reported losses.
        slow("llama", 2, "context=2", "bf16", (9, 8)),
        exhaustive("t5", 2, "context=2 zero=3", "bf16", (17, 16)),
        exhaustive("xlnet", 4, "context=2 tensor=2 sequence=true", "fp16", (15, 11)),
    ],
)
def test_on_the_simulated_gpu_no_pass_waits_or_sends_more_than_it_must(
    case, ranks, layout, precision, exchanges, corpus, trained, tmp_path
):
    family, *settings = *family_and_settings(case), *SHORT
    gpu = SimulatedGpu(bf16=False, sections=TRAINING_SECTIONS, reports=tmp_path / "reports")
    overrides = (*on_layout(f"{layout} micro_size=12"), f"train.precision={precision}")
    launch(
        *tiny(family, corpus, tmp_path / "run", *settings, *overrides), ranks=ranks, before=scaled_down, gpu=gpu
    ).ok()
    assert_same_run(tmp_path / "run", trained(family, *settings), TOLERANCE[precision])
    for name, expected in zip(("forward", "backward"), exchanges, strict=True):
        counts = gpu.report()["sections"][name][1]
        assert sum(count for kind, count in counts["collectives"].items() if "all_to_all" in kind) == expected
        assert not [line for line in counts["host_waits"] if "zero/" not in line]


def unchecked(rank):
    from maskwork.ops import backends

    backends.self_check_cases = lambda *arguments: ()  # Other tests pay for the interpreter's slowness.


@pytest.mark.parametrize(
    ("family", "setting"), [exhaustive("llama", "model.kv_heads=1"), exhaustive("xlnet", "model.memory=0")]
)
def test_the_triton_kernels_take_what_the_all_to_all_gives(family, setting, corpus, trained, tmp_path):
    """Those are views of one buffer, which rotary positions turn in place, and of which XLNet's keys are a part."""
    small = ("model.layers=1", "model.heads=2", "batch.global_size=2", "data.seq_len=11", *DROPOUT, setting)
    small += ("train.steps=2", "train.valid_every=0")
    gpu = SimulatedGpu(bf16=False, triton=True, reports=tmp_path / "reports")
    launch(
        *tiny(family, corpus, tmp_path / "run", *small, "parallel.context=2", "train.attention=triton"),
        ranks=2,
        before=unchecked,
        gpu=gpu,
    ).ok()
    assert_same_run(tmp_path / "run", trained(family, *small))
    assert "triton forward" in gpu.report()["total"]["launches"]
