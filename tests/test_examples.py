"""The recipes in examples/ run at a tiny size, and its scripts run on exports."""

import json
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import maskwork
from examples import fill_blanks, token_classification
from maskwork.config import read_settings
from maskwork.planning.layout import check_layouts
from tests.corpus import documents
from tests.data_pipeline.tokenizer.support import trained as trained_tokenizer
from tests.journeys.support import language_model
from tests.marks import exhaustive
from tests.ranks import history, launch
from tests.recipes import recipe_of

EXAMPLES = Path(__file__).parents[1] / "examples"
# tests/test_manual.py runs these, as their pages do.
IN_THE_MANUAL = {"continue_gpt2.yaml", "llama_1b.yaml", "llama_rehearsal.yaml"}
CHINESE = "今天 天气 很好 我们 学习 语言 模型 北京 朋友 喜欢 图书馆 电脑 ， 。".split()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted({path.name for path in EXAMPLES.glob("*.yaml")} - IN_THE_MANUAL))
def test_the_commands_at_the_top_of_a_recipe_run(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(EXAMPLES)
    for folder, text, encoding in (
        ("texts", "\n".join(documents()[:20]), "utf-8"),
        ("chinese-texts", "".join(random.Random(0).choices(CHINESE, k=20_000)), "gbk"),
    ):
        Path(folder).mkdir()
        Path(folder, "a.txt").write_text(text, encoding)
    Path("pairs.csv").write_text("english,german\n" + "".join(f"{n} dogs run.,{n} Hunde laufen.\n" for n in range(200)))
    tiny, text = ["train.steps=3", "train.valid_batches=1", "monitoring.port=0"], (EXAMPLES / recipe).read_text()
    for command in re.findall(r"^#   maskwork (.*)", text, re.MULTILINE):
        launch(*shlex.split(command), *tiny * command.startswith("train")).ok()
    (run,) = Path("runs").iterdir()
    assert [line["step"] for line in history(run) if "valid_loss" in line] == [3]


@pytest.mark.parametrize("recipe", sorted(path.name for path in EXAMPLES.glob("*.yaml")))
def test_a_recipe_divides_among_eight_ranks(recipe):
    # The batch does not depend on the model that a recipe starts or learns from, which is not fetched.
    values = read_settings(EXAMPLES / recipe)
    values.pop("teacher", None)
    if values["model"].pop("init_from", None):
        values["model"]["family"] = "gpt"
    check_layouts(recipe_of(values), 8)


@pytest.fixture(scope="module")
def export(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("examples") / "export"
    maskwork.load(trained("bert")).export(out)
    return out


def test_a_blank_gets_the_token_that_the_model_prefers(export, capsys):
    fill_blanks.main([str(export), "The ___ is called."])
    model = maskwork.load(export)
    (logits,), text = model.logits([masked := "The<mask> is called."]), model.tokenizer.encode(masked)
    best = model.tokenizer.decode([int(logits[text.tokens.index("<mask>")].argmax())], skip_special_tokens=False)
    assert capsys.readouterr().out.startswith(f"The [{best.strip()}] is called.")


def test_words_are_tagged(export, tmp_path, capsys):
    tags, rng = {"the": "O", "value": "O", "Oslo": "B-LOC", "Python": "B-MISC"}, random.Random(0)
    sentences = ("".join(f"{word} {tags[word]}\n" for word in rng.choices(list(tags), k=5)) for _ in range(96))
    (data := tmp_path / "a.conll").write_text("-DOCSTART- O\n\n" + "\n".join(sentences))
    token_classification.main(f"{export} {data} {data} --out {tmp_path / 'tagger'} --epochs 10 --lr 5e-3".split())
    assert "Epoch 10: 100.0%" in capsys.readouterr().out
    found = transformers.pipeline("token-classification", str(tmp_path / "tagger"))("the Oslo value")
    assert "B-LOC" in {entity["entity"] for entity in found if entity["start"] <= 4 < entity["end"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "objective"), [("Llama", "causal_lm"), exhaustive("Bert", "masked_diffusion")]
)
def test_the_comparison_of_vocabularies_scores_every_model_on_rows_of_one_length(
    architecture, objective, tmp_path, cli
):
    own = (
        transformers.BertTokenizer(vocab=trained_tokenizer("wordpiece").get_vocab()) if architecture == "Bert" else None
    )
    model, text = language_model(tmp_path / "model", architecture, tokenizer=own), tmp_path / "text.txt"
    text.write_text("\n".join(documents()[:20]))
    (held_out := tmp_path / "held-out.txt").write_text(documents()[20])
    script = EXAMPLES / "new_vocabulary.py"
    options = ("--add", "20", "--steps", "2", "--length", "16", "train.valid_every=0", "monitoring.port=0")
    command = [sys.executable, script, model, text, held_out, tmp_path / "out", *options]
    printed = dict(re.findall(r"(.+): (\S+) bits per byte", subprocess.check_output(command, text=True)))
    settings = ("data.seq_len=16", f"objective.name={objective}")
    scores = json.loads(cli("evaluate", "lm", model, "--data", held_out, *settings, "--json").out)
    assert len(printed) == 4 and printed["old tokens, untrained"] == f"{scores['bits_per_byte']:.3f}"
