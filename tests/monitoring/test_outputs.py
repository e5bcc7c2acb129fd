import json
import shutil
from html.parser import HTMLParser

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maskwork.config import load_config
from maskwork.config.phases import phases_of
from maskwork.monitoring.record import StepRecord
from maskwork.monitoring.sinks.prometheus_endpoint import Target, write_targets
from maskwork.monitoring.sinks.terminal import TerminalSink
from tests.corpus import tiny
from tests.ranks import history, launch


def test_tensorboard_forgets_steps_that_were_done_again(corpus, tmp_path):
    command = tiny("gpt", corpus, tmp_path, "checkpoint.every=2", "monitoring.profile=[2]")
    launch(*command, "train.stop_at=4").ok()
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000004")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    launch(*command).ok()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [line["step"] for line in history(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in history(tmp_path)])
    (trace,) = (tmp_path / "profiles").iterdir()
    assert trace.name == "step-2-rank-0.json" and any(
        "_Attention" in event["name"] for event in json.loads(trace.read_text())["traceEvents"]
    )


def test_a_slow_first_step_does_not_linger_in_the_rate(caplog):
    caplog.set_level("INFO", "maskwork")
    terminal = TerminalSink(phases_of(load_config("quickstart", ["train.steps=62", "monitoring.log_every=1e-9"])))
    for step, seconds in enumerate([30.0, 2.0], 1):
        terminal.record(StepRecord(step, 1.0, 1.0, 1e-3, 1000, 1000 * step, seconds))
    assert caplog.messages[-1].endswith("500 tokens/s  0:02:00 left")


@pytest.mark.parametrize(
    ("hosts", "listed"), [(["127.0.0.1"] * 4, ["0", "1"]), (["a", "a", "b", "b"], ["0", "1", "2", "3"])]
)
def test_the_targets_file_leaves_out_the_loopback_of_other_machines(hosts, listed, tmp_path, caplog):
    targets = [Target(f"{host}:{9400 + rank % 2}", "aabb"[rank], rank, 0) for rank, host in enumerate(hosts)]
    write_targets(tmp_path, targets)
    entries = json.loads((tmp_path / "prometheus-targets.json").read_text())
    assert [entry["labels"]["rank"] for entry in entries] == listed
    assert ("monitoring.host=0.0.0.0" in caplog.text) == (len(listed) < 4)


def test_the_report_is_self_contained_and_names_stay_text(trained, tmp_path, cli):
    hostile = shutil.copytree(trained("unilm"), tmp_path / "<script>$x^$")
    (hostile / "metrics.jsonl").write_text(
        (hostile / "metrics.jsonl").read_text().replace("unilm_seq2seq", '<b onload=\\"x\\">')
    )
    assert cli("report", hostile, trained("t5"), "--out", tmp_path / "page.html").status == 0
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert {"<script>$x^$", 'Loss of objective <b onload="x">', "model.family", "Gradient norm"} <= set(texts)
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    assert all(attributes["src"].startswith("data:image/svg") for tag, attributes in tags if tag == "img")
    assert cli("report", tmp_path, "--out", tmp_path / "none.html").status == 2
