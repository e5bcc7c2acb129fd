"""Finding spikes, and the commands that the report prints for them."""

import base64
import html
import json
import os
import re
import shlex
import shutil
import subprocess
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskwork.config.loading import read_settings
from maskwork.monitoring import report
from maskwork.monitoring.charts import Line, draw_chart
from maskwork.monitoring.curves import History
from maskwork.monitoring.rollback import quoted
from maskwork.monitoring.spikes import SpikeFinder
from tests.corpus import documents
from tests.monitoring.test_report import write_history
from tests.ranks import history, launch
from tests.recipes import prepared


def noisy_run(steps, noise=0.03, seed=0):
    """A falling loss, and a gradient norm that climbs through the warm-up and has a long tail."""
    rng, step = np.random.default_rng(seed), np.arange(steps)
    losses = (2.5 + 8 / (1 + step / 30)) * np.exp(noise * rng.standard_normal(steps))
    norms = np.minimum(1, 0.1 + step / 100) * np.exp(3 * noise * rng.laplace(size=steps))
    return [{"loss": loss, "grad_norm": norm} for loss, norm in zip(losses.tolist(), norms.tolist(), strict=True)]


def spikes_in(lines):
    finder = SpikeFinder()
    for step, line in enumerate(lines, 1):
        finder.add({"step": step} | line, step)
    return [(spike.first, spike.last, *spike.peaks, *["skipped"] * len(spike.skipped)) for spike in finder.spikes]


@pytest.mark.parametrize("noise", [0, 0.003, 0.02])
def test_noise_is_no_spike_and_nor_is_a_new_phase(noise):
    later = [
        {"loss": 2 * line["loss"], "grad_norm": 9 * line["grad_norm"], "phase": 2} for line in noisy_run(99, noise)
    ]
    assert spikes_in([*noisy_run(5000, noise), *later]) == []


def test_a_step_that_draws_a_hard_source_is_no_spike():
    lines, rng = noisy_run(2000, 0.002)[1000:], np.random.default_rng(1)
    alone, mixed = [], []
    for line in lines:
        easy, hard, is_hard = line["loss"], 3 * line["loss"], rng.random() < 0.02
        alone.append(line | {"loss": hard, "source_loss": {"hard": hard}} if is_hard else line)
        share = 0.3 if is_hard else 0.01
        mixed.append(line | {"loss": share * hard + (1 - share) * easy, "source_loss": {"a": easy, "b": hard}})
    assert spikes_in(alone) == []
    assert spikes_in(mixed) == []
    mixed[900] |= {"loss": 2 * mixed[900]["loss"], "source_loss": {"a": 6.0, "b": mixed[900]["source_loss"]["b"]}}
    assert spikes_in(mixed) == [(901, 901, "loss")]


def test_spikes_are_found_whole_with_what_rose():
    lines = noisy_run(2000, 0.01)
    for step, figure, factor in ((60, "loss", 1.5), (500, "grad_norm", 5), (501, "loss", 2), (502, "loss", 1.3)):
        lines[step - 1][figure] *= factor
    lines[519]["loss"] *= 1.2  # A spike does not hide the next.
    lines[699] |= {"loss": None, "grad_norm": None, "skipped": True}
    lines[799] |= {"skipped": True}
    lines[899] |= {"grad_norm": None, "skipped": True, "loss_scale": 1024}
    for line in lines[1499:]:
        line["loss"] *= 2
    assert spikes_in(lines) == [
        (60, 60, "loss"),
        (500, 502, "grad_norm", "loss"),
        (520, 520, "loss"),
        (700, 700, "loss", "grad_norm", "skipped"),
        (800, 800, "skipped"),
        (1500, 1599, "loss"),
    ]


@settings(max_examples=25)
@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])) | st.just("a\x1b[2J'\\\n\u202e$(id)"))
def test_a_shell_reads_a_printed_word_back_and_a_terminal_obeys_none_of_it(word):
    printed = subprocess.run(["bash", "-c", f"printf %s {quoted(word)}"], capture_output=True, check=True)
    assert printed.stdout == os.fsencode(word) and quoted(word).isprintable()


def test_the_chart_marks_peaks_and_skipped_steps(tmp_path):
    curve = History(write_history(tmp_path, noisy_run(50))).curves["loss", ""]
    for svg in draw_chart([Line(curve, "red", (), [(20, 20_000, 12.0), (30, 30_000, np.inf)])]).values():
        assert {'id="spikes"', 'id="skipped"'} <= set(re.findall(r'id="\w+"', base64.b64decode(svg).decode()))


def test_the_page_draws_the_layers_and_the_experts_and_keeps_names_as_text(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(report, "draw_chart", lambda lines, **options: drawn.append(lines) or {})
    layers = {f"blocks.{number}": 1.0 for number in range(40)} | {"blocks.1": 70.0, "<b>head": 2.0}
    figures = {"layer_max_activation": layers, "expert_load_max": {"blocks.0": 1.5}}
    write_history(tmp_path, [{"loss": 1}, {"loss": 1} | figures])
    page = report.render_report([tmp_path])
    activations, loads = drawn[-2:]
    assert len(activations) == 17 and max(line.curve.last.value for line in activations) == 70
    assert [line.curve.last for line in loads] == [(1.5, 2)]
    assert "<b>" not in page and all(f"<td>{html.escape(layer)}</td>" in page for layer in layers)


def test_a_row_that_does_not_move_its_batch_is_listed_and_is_no_spike(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "draw_chart", lambda lines, **options: {})
    write_history(tmp_path, noisy_run(200))
    losses = [5 + step % 7 / 10 + 3 * (60 <= step <= 62) + 4 * (step > 150) for step in range(201)]
    lines = [{"step": step, "highest": [[3, losses[step]]]} for step in range(1, 201)]
    lines[150]["opening"], lines[20]["highest"], lines[21]["highest"] = {}, [], [[0, None]]
    (tmp_path / "batches.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step":201,"hi')
    page = report.render_report([tmp_path])
    table = page.partition("Hardest rows")[2].partition("</table>")[0]
    assert re.findall("<td>(.*?)</td>", table) == ["60 to 62", "8.60", "5.20"] and "Spikes of" not in page


@pytest.fixture
def commands_of(cli, monkeypatch):
    """Gives the page of a run, and the commands on it."""
    monkeypatch.setattr(report, "draw_chart", lambda lines, **options: {})

    def read(run):
        assert cli("report", run, "--out", "report.html").status == 0
        page = Path("report.html").read_text()
        return html.unescape(page), [html.unescape(each) for each in re.findall(r"<pre>\n(.*?)\n</pre>", page, re.S)]

    return read


def as_a_shell_reads(command, monkeypatch):
    """The arguments that bash would give to maskwork. This process enters the folder that it would run in."""
    script = 'maskwork() { printf "%s\\0" "$PWD" "$@"; }\n' + command
    folder, *arguments = subprocess.check_output(["bash", "-ec", script], text=True).split("\0")[:-1]
    monkeypatch.chdir(folder)
    return arguments


def first_batch_with(text, overrides):
    """The number of the first batch that holds this, so that a test can choose a seed that meets it after the start."""
    _, inputs = prepared(read_settings("gpt-tiny", overrides))
    tokens = [token for token, spelling in enumerate(inputs.tokenizer.vocabulary.spellings) if text in spelling]
    batches = islice(inputs.loaders.train.batches(range(4)), 200)
    return next((each.number for each in batches if any(np.isin(x.labels, tokens).any() for x in each.examples)), 0)


@pytest.mark.slow
def test_a_garbage_document_is_found_from_the_report_and_passed_over(cli, commands_of, tmp_path, monkeypatch):
    (work := tmp_path / "it's a [run] & <b>").mkdir()
    monkeypatch.chdir(work)
    rng, words = np.random.default_rng(0), sorted(set(re.findall("[a-z]{4,}", documents()[0])))[:8]
    texts = [{"id": f"page-{number}", "text": " ".join(rng.choice(words, 100))} for number in range(300)]
    garbage = "".join(rng.choice([*"\x1b\x07\x9b\u202e]0;{}|~^#@%", "<script>"], 60))
    texts.insert(133, {"id": "bad\x1b[2J<i>", "text": garbage})
    Path("crawl.jsonl").write_text("".join(json.dumps(each) + "\n" for each in texts))
    assert cli("data", "prepare", "crawl.jsonl", "--out", "corpus", "--vocab-size", 450).status == 0
    small = ("data.train=corpus", "model.width=32", "model.ffn=64", "model.layers=1", "data.seq_len=48")
    course = ("batch.global_size=4", "train.steps=130", "optimizer.lr=1e-2", "optimizer.warmup=5")
    saving = ("checkpoint.every=20", "checkpoint.keep=20", "train.skip_batches=[[5,7]]", "monitoring.port=0")
    given = [*small, *course, *saving, "out=run"]
    seed = next(seed for seed in range(99) if 70 < first_batch_with(b"\x1b", [*given, f"seed={seed}"]) < 120)
    launch("train", "gpt-tiny", *given, f"seed={seed}").ok()

    monkeypatch.chdir(tmp_path)
    page, (show, roll_back) = commands_of(work / "run")
    step = int(shlex.split(show)[-1])
    assert f"It goes back to step {(step - 1) // 20 * 20}," in page
    shown = cli(*as_a_shell_reads(show, monkeypatch))
    assert "crawl.jsonl, id bad\\x1b[2J<i>" in shown.out and shown.out.replace("\n", "").isprintable()
    (worst,) = json.loads(cli(*as_a_shell_reads(f"{show} --json --count 1", monkeypatch)).out)["examples"]
    assert "bad\x1b[2J<i>" in [origin["id"] for origin in worst["documents"]]

    launch(*as_a_shell_reads(roll_back, monkeypatch)).ok()
    first, second = history(work / "run"), history(branch := work / f"run-skip-{step}")
    assert [line["loss"] for line in second[: step - 1]] == [line["loss"] for line in first[: step - 1]]
    assert len(second) == 130 and commands_of(branch)[1] == []
    assert json.loads(cli("data", "preview", branch, "--step", 5, "--json").out)["batch"] == 8

    shutil.rmtree(work / "run" / "checkpoints")
    page, (_, again) = commands_of(work / "run")
    assert f"No checkpoint from before step {step} is left" in page
    launch(*as_a_shell_reads(again, monkeypatch)).ok()
    assert [line["loss"] for line in history(f"{branch}-2")] == [line["loss"] for line in second]
