"""What the README and the guides show must run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import maskwork
from maskwork.launcher.manual import manual
from tests.checkpoint.published import publish
from tests.corpus import documents
from tests.ranks import assert_same_run, history, launch
from tests.tasks.support import labelled

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for pattern in ("README.md", "examples/README.md", "docs/*.md")
    for path in sorted(ROOT.glob(pattern))
}
# Pages whose examples have a test of their own. That of own_family.md is in tests/models/test_family.py.
TESTED_APART = ("docs/tutorial.md", "docs/cluster.md", "docs/own_objective.md", "docs/own_family.md")
BLOCK = re.compile(r"```(sh|python|yaml)\n(.*?)```", re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder, but for examples/."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")


def follow(page, *settings):
    """Run a page's blocks in order, with `settings` added to each `maskwork train`. Returns what each printed."""
    printed = []

    def python(*arguments):
        printed.append(subprocess.check_output([sys.executable, *arguments], text=True))

    for language, block in BLOCK.findall(PAGES[page]):
        if named := re.match(r"# (\w+\.(?:py|yaml))", block):
            Path(named[1]).write_text(block)
        elif language == "python":
            python("-c", block)
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            line, _, ranks = line.partition("--ranks")
            match shlex.split(line, comments=True):
                case ["python", *arguments]:
                    python(*arguments)
                case ["maskwork", command, *arguments]:
                    arguments += [*settings, "monitoring.port=0"] * (command == "train")
                    printed.append(launch(command, *arguments, ranks=int(ranks or 1)).ok().out)
    return printed


def anchors(text):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


def test_the_configuration_page_is_current():
    assert PAGES["docs/configuration.md"] == manual()


def test_every_public_name_exists_and_is_in_the_manual():
    assert all(getattr(maskwork, name) and f"`{name}" in PAGES["docs/python.md"] for name in maskwork.__all__)


def test_links_lead_to_a_file_and_a_heading():
    links = [(page, *link) for page, text in PAGES.items() for link in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text)]
    assert links
    for page, file, anchor in links:
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target.read_text())), (page, file, anchor)


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(PAGES[page]) and page not in TESTED_APART])
def test_a_page_runs_with_nothing_but_the_readers_files(page, folder):
    Path("texts").mkdir()
    for number, text in enumerate(documents()):
        Path("texts", f"{number}.txt").write_text(text)
    Path("held-out.txt").write_text(documents()[0])
    labelled(Path("train.csv"), 40), labelled(Path("valid.csv"), 9)
    Path("pairs.csv").write_text("english,german\n" + "".join(f"page {n},Seite {n}\n" for n in range(400)))
    assert follow(page, "train.steps=4")


def test_the_page_on_ones_own_objective_trains_with_it(folder):
    follow("docs/own_objective.md", "train.steps=4")
    assert list(history("runs/middle")[-1]["objective_loss"]) == ["middle:fill_the_middle"]


@pytest.mark.slow
def test_the_tutorial_lowers_the_loss_and_transformers_opens_its_export(folder):
    # A folder of that name comes before the hub.
    publish(Path("distilbert/distilgpt2"), "GPT2", "LMHeadModel")
    _, before, _, _, after, _, _, by_transformers = follow("docs/tutorial.md", "train.steps=8")
    losses = [float(re.search(r"^loss +(\S+)", result, re.M)[1]) for result in (before, after)]
    assert losses[1] < losses[0]
    assert by_transformers.startswith("A class definition")
    assert (ROOT / "examples" / "continue_gpt2.yaml").read_text().partition("\n")[2] in PAGES["docs/tutorial.md"]


@pytest.mark.slow
def test_the_rehearsal_for_a_cluster_is_the_same_run_on_each_layout(folder):
    follow("docs/cluster.md")
    assert_same_run("runs/two", "runs/one", tolerance=1e-3)
    assert history("runs/two")[-1]["phase"] == 2
