import base64
import json
import re

import numpy as np
import pytest

from maskwork.monitoring import report
from maskwork.monitoring.charts import Line, draw_chart
from maskwork.monitoring.curves import History


def write_history(run, lines):
    lines = ({"step": step, "tokens": 1000, "step_seconds": 0.5} | line for step, line in enumerate(lines, 1))
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run / "metrics.jsonl"


def test_a_long_history_keeps_its_means_its_spikes_its_start_and_its_phases(tmp_path):
    losses = np.random.default_rng(0).uniform(2, 3, 20_000)
    losses[12_344] = 50
    history = History(write_history(tmp_path, [{"loss": x, "phase": 1 + (n >= 7_007)} for n, x in enumerate(losses)]))
    curve = history.curves["loss", ""]
    assert len(curve.bins) < 600 and [each.count for each in curve.bins[:25]] == [1] * 25
    starts = np.cumsum([each.count for each in curve.bins])
    assert [each.values for each in curve.bins] == pytest.approx([part.sum() for part in np.split(losses, starts[:-1])])
    assert (curve.highest, curve.lowest) == ((50, 12_345), (losses.min(), losses.argmin() + 1))
    assert history.phase_starts == [(7_007, 7_007_000)] and 7_007 in starts
    assert history.curves["speed", ""].median == 2000


def test_each_view_has_its_own_axis(tmp_path):
    history = History(write_history(tmp_path, [{"loss": 100 / step} for step in range(1, 1001)]))
    views = draw_chart([Line(history.curves["loss", ""], "red", ())])
    labels = {view: set(re.findall(r">([^<>]+)</text>", base64.b64decode(svg).decode())) for view, svg in views.items()}
    assert {"steps", "200", "1k"} <= labels["steps linear"] and {"tokens", "200k", "1M"} <= labels["tokens linear"]
    assert {"0.1", "1", "10", "100", "10k", "100k"} <= labels["tokens log"]


def test_the_page_has_the_state_scores_from_step_0_and_every_source(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "draw_chart", lambda lines, **options: {})
    sources = {f"s{number}": number for number in range(14)}
    first = {"first_scores": {"f1": 12.5}, "source_loss": sources}
    write_history(tmp_path, [first, {"scores": {"f1": 80}}, {"scores": {"f1": 70}}])
    (tmp_path / "status.json").write_text('{"state": "failed", "error": "The disk is full."}')
    text = " ".join(re.sub(r"<[^>]*>", " ", report.render_report([tmp_path])).split())
    assert f"{tmp_path.name} failed 3 3,000" in text and "failed: The disk is full." in text
    assert f"Score f1 {tmp_path.name} 12.50 step 0 80.00 step 2 70.00 step 3" in text
    assert all(f"Loss on {name} " in text for name in sources)
