"""A student against transformers and trl, on every layout, and what is refused."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from maskwork.steps import Section
from tests.corpus import tiny
from tests.marks import exhaustive
from tests.ranks import assert_same_run, history, launch
from tests.simulated_cuda import SimulatedGpu
from tests.steps.imitating import Imitating
from tests.steps.second_step import SGD, assert_stepped, by_document, ok, second_batch

WIDER = ("model.width=64", "model.vocab_size=700", "model.layers=2")
"""A teacher whose table has more rows than the tokenizer has entries."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "teachers", "auto"),
    [("gpt", "llama", AutoModelForCausalLM), exhaustive("modernbert", "bert", AutoModelForMaskedLM)],
)
def test_the_loss_and_the_gradients_are_trls(family, teachers, auto, corpus, trained, cli, tmp_path):
    gkd = pytest.importorskip("trl.experimental.gkd")
    ok(cli("export", trained(teachers, *WIDER), "--out", tmp_path / "teacher"))
    taught = (f"teacher.model={tmp_path / 'teacher'}", "teacher.weight=0.7", "teacher.temperature=2")
    arguments = tiny(family, corpus, tmp_path / "run", *SGD, *taught)
    for step in (1, 2):
        ok(cli(*arguments, f"train.stop_at={step}"))
        ok(cli("export", tmp_path / "run", "--out", tmp_path / str(step)))
    teacher, student, after = (auto.from_pretrained(tmp_path / name) for name in ("teacher", "1", "2"))

    examples = second_batch(arguments)
    labels = torch.cat([torch.as_tensor(each.labels).long() for each in examples])
    s, t = (
        torch.cat([by_document(model, x)[x.targets] for x in examples])[labels >= 0] for model in (student, teacher)
    )
    t, labels = t.detach()[:, : s.shape[1]], labels[labels >= 0]
    divergence = 4 * gkd.GKDTrainer.generalized_jsd_loss(s[None], t[None], labels[None], beta=0, temperature=2)
    entropy = F.cross_entropy(s, labels)
    (loss := 0.7 * divergence + 0.3 * entropy).backward()

    line = history(tmp_path / "run")[-1]
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert line["loss_terms"] == pytest.approx({"target": entropy.item(), "distillation": divergence.item()}, rel=1e-4)
    assert_stepped(student, after)
    assert str(tmp_path) not in (tmp_path / "2" / "README.md").read_text()


@pytest.mark.parametrize(
    "family", ["gpt", *map(exhaustive, ["t5", "xlnet", "unilm", "bert", "modernbert", "gemma"])], ids=str
)
def test_a_copy_of_the_teacher_has_nothing_to_learn_from_it(family, corpus, trained, cli, tmp_path):
    """And its held-out loss is the teacher's own."""
    alone = ["model.memory=0"] * (family == "xlnet")
    teacher = trained(family, *alone)
    copy = (f"model.init_from={teacher}", f"teacher.model={teacher}", "model.dropout=0", "train.steps=2")
    ok(cli(*tiny(family, corpus, tmp_path, *copy, *alone, "optimizer.lr=0.1")))
    first, second = history(tmp_path)
    assert abs(first["loss_terms"]["distillation"]) < 1e-6 < second["loss_terms"]["distillation"]
    assert first["first_valid_loss"] == pytest.approx(history(teacher)[-1]["valid_loss"], rel=1e-5)


def student(corpus, out, teacher, *overrides):
    """With phases that change the teacher's part, and then do without it."""
    phases = "[{after_step: 2, teacher: {weight: 1, temperature: 3}}, {after_step: 5, teacher: {weight: 0}}]"
    regularised = ("optimizer.label_smoothing=0.1", "optimizer.z_loss=0.01", "batch.micro_size=3")
    return tiny("gpt", corpus, out, f"teacher.model={teacher}", f"phases={phases}", *regularised, *overrides)


@pytest.fixture(scope="module")
def teacher(trained):
    return trained("llama", *WIDER)


@pytest.fixture(scope="module")
def reference(corpus, teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("student")
    launch(*student(corpus, out, teacher)).ok()
    return out


def test_phases_change_the_teachers_share_and_checkpoints_leave_it_out(reference):
    lines = history(reference)
    assert lines[0]["loss"] == pytest.approx(sum(lines[0]["loss_terms"].values()) / 2)
    assert lines[3]["loss"] == pytest.approx(lines[3]["loss_terms"]["distillation"])
    assert not lines[5].get("loss_terms")
    index = json.loads(max(reference.glob("checkpoints/*/manifest.json")).read_text())["index"]
    assert "weights/embedding.tokens" in index and not any("teacher" in name for name in index)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ((8, "parallel.tensor=2", "parallel.pipeline=2"), (2, "parallel.zero=3")),
        exhaustive((2, "parallel.context=2"), (2, "parallel.zero=2", "parallel.recompute=true")),
        exhaustive((2, "parallel.tensor=2", "parallel.sequence=true"), (2, "parallel.pipeline=2")),
    ],
)
def test_a_layout_and_a_resume_on_another_give_the_same_run(first, then, corpus, teacher, reference, tmp_path):
    moved = shutil.copytree(teacher, tmp_path / "moved")
    launch(*student(corpus, tmp_path / "run", teacher, "train.stop_at=3", *first[1:]), ranks=first[0]).ok()
    launch(*student(corpus, tmp_path / "run", moved, *then[1:]), ranks=then[0]).ok()
    assert_same_run(tmp_path / "run", reference)


@pytest.mark.slow
def test_both_passes_are_cuda_graphs(corpus, teacher, reference, tmp_path):
    ended = launch(*student(corpus, tmp_path, teacher, "train.graphs=on"), gpu=SimulatedGpu(bf16=False)).ok()
    assert "CUDA graphs agree" in ended.err and "differs" not in ended.err
    assert_same_run(tmp_path, reference)


def test_a_resume_refuses_a_teacher_that_has_changed(corpus, teacher, cli, tmp_path):
    ok(cli("export", teacher, "--out", tmp_path / "teacher"))
    arguments = tiny("gpt", corpus, tmp_path / "run")
    ok(cli(*arguments, f"teacher.model={teacher}", "train.stop_at=1"))
    ok(cli(*arguments, "train.stop_at=2"))
    assert "distillation" in history(tmp_path / "run")[-1]["loss_terms"]
    ok(cli(*arguments, f"teacher.model={teacher}", "teacher.weight=0", "train.stop_at=3", "--amend"))
    assert not history(tmp_path / "run")[-1].get("loss_terms")
    assert "holds for a whole run" in cli(*arguments, "teacher=null").err

    changed = AutoModelForCausalLM.from_pretrained(tmp_path / "teacher")
    changed.model.norm.weight.data[-1] += 1e-3
    changed.save_pretrained(tmp_path / "teacher")
    ended = cli(*arguments, f"teacher.model={tmp_path / 'teacher'}")
    assert ended.status == 2 and "is not the one that" in ended.err and "at step 6" in ended.err


class ImitatingATrainedModel(Imitating):
    class Settings(Section):
        twin: str

    def origins(self):
        return {"twin": self.settings.twin}


def test_a_users_second_network_starts_from_the_model_that_its_step_names(corpus, trained, cli, tmp_path):
    step = (f"step.name={__name__}:ImitatingATrainedModel", f"step.twin={trained('gpt')}")
    ok(
        cli(
            *tiny(
                "gpt", corpus, tmp_path, *step, f"model.init_from={trained('gpt')}", "model.dropout=0", "train.steps=1"
            )
        )
    )
    assert history(tmp_path)[0]["loss_terms"]["imitation"] < 1e-10


def test_a_student_starts_from_some_layers_with_the_teachers_tokenizer(text_file, trained, cli, tmp_path):
    teacher = trained("modernbert")
    run = (f"data.train={text_file}", f"out={tmp_path / 'run'}", "train.steps=2", "optimizer.lr=1e-12")
    for step in (1, 2):
        taught = (f"teacher.model={teacher}", "teacher.layers=[0,2]", f"train.stop_at={step}", "monitoring.port=0")
        ok(cli("train", "modernbert-tiny", *run, *taught))
    models = []
    for name, folder in (("whole", teacher), ("part", tmp_path / "run")):
        ok(cli("export", folder, "--out", tmp_path / name))
        models.append(AutoModelForMaskedLM.from_pretrained(tmp_path / name))
    whole, part = models
    del whole.model.layers[1]
    assert part.config.layer_types == ["full_attention", "sliding_attention"]
    torch.testing.assert_close(list(part.parameters()), list(whole.parameters()))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("gpt", ["objective.name=masked_lm"], "predicts the token after a place"),
        ("gpt", ["objective.name=fill_in_the_middle"], "does not know the tokens"),
        ("t5", [], "one has an encoder and a decoder"),
        ("xlnet", [], "cannot read this run's rows"),
        ("elmo", [], "no softmax over its tokenizer's tokens"),
        ("bert", ["objective.name=replaced_tokens"], "needs an objective that predicts tokens"),
        ("llama", ["teacher.layers=[0,2]"], "has the layers 0 to 1"),
        ("gpt", ["step.name=tests.steps.imitating:Imitating"], "subclass"),
        ("gpt", ["teacher.model=./nowhere"], "teacher.model: "),
        ("gpt", ["teacher=some/name"], "teacher.model"),
    ],
)
def test_what_cannot_be_distilled_is_refused(family, overrides, message, corpus, teacher, cli, tmp_path):
    ended = cli(*tiny(family, corpus, tmp_path, f"teacher.model={teacher}", *overrides))
    assert ended.status == 2 and message in ended.err, ended.err


def test_another_tokenizer_of_the_same_size_is_refused(corpus, teacher, text_file, cli, tmp_path):
    tokenizer = json.loads((corpus / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    other = f"data.tokenizer={tmp_path / 'tokenizer.json'}"
    ended = cli(*tiny("gpt", text_file, tmp_path / "run", f"teacher.model={teacher}", other))
    assert ended.status == 2 and "has another tokenizer than this run" in ended.err
