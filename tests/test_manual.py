"""What the README and the guides show must run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import maskwork
from maskwork.launcher.manual import manual
from tests.corpus import documents
from tests.ranks import history, launch
from tests.tasks.support import labelled

ROOT = Path(__file__).parents[1]
# Later pages use what earlier ones made.
PAGES = (
    "docs/data.md",
    "docs/recipes.md",
    "docs/objectives.md",
    "docs/scaling.md",
    "docs/operations.md",
    "docs/finetuning.md",
    "docs/python.md",
    "docs/kernels.md",
    "README.md",
)


def test_the_configuration_page_is_current():
    assert (ROOT / "docs" / "configuration.md").read_text() == manual()


def test_every_public_name_exists_and_is_in_the_manual():
    page = (ROOT / "docs" / "python.md").read_text()
    assert all(getattr(maskwork, name) and f"`{name}" in page for name in maskwork.__all__)


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for link in re.findall(r"\]\(([^)#]+)", page.read_text())
    ]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_commands_run_on_tiny_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    for number, text in enumerate(documents()):
        (tmp_path / "texts" / f"{number}.txt").write_text(text)
    labelled(tmp_path / "train.csv", 40), labelled(tmp_path / "valid.csv", 9)
    for page in PAGES:
        for language, block in re.findall(r"```(sh|python|yaml)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            if named := re.match(r"# (\w+\.(?:py|yaml))", block):
                (tmp_path / named[1]).write_text(block)
            elif language == "python":
                subprocess.run([sys.executable, "-c", block], check=True)
            for line in re.findall(r"^maskwork (.*)", block, re.MULTILINE) if language == "sh" else ():
                line, _, ranks = line.partition("#")[0].partition("--ranks")
                launch(
                    *shlex.split(line),
                    *["train.steps=4", "monitoring.port=0"] * line.startswith("train"),
                    ranks=int(ranks or 1),
                ).ok()
    assert list(history(tmp_path / "runs" / "middle")[-1]["objective_loss"]) == ["middle:fill_the_middle"]
    assert len(history(tmp_path / "runs" / "t5")) == 4 and (tmp_path / "exported-gpt" / "model.safetensors").exists()
