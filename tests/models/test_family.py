"""The manual's own examples of a family: one file outside the package."""

import ast
import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

import maskwork
from maskwork import layers
from maskwork.checkpoint.hf import adapter_for
from maskwork.config import FAMILIES, ModelSettings
from maskwork.errors import UserError
from maskwork.launcher.manual import manual
from maskwork.model_parallel.linear import give_matmul
from maskwork.models import build_model, config_class, get_model_spec, resolve_model
from maskwork.models.families.llama import LLAMA
from maskwork.models.layers.experts.settings import ExpertsConfig
from maskwork.models.registry import tensor_problem
from maskwork.ops.fp8 import Fp8Matmul
from maskwork.runs.models import open_model
from tests.corpus import tiny
from tests.models import macaron
from tests.ranks import assert_same_run, history, launch
from tests.tasks.support import finetune, labelled

PACKAGE = Path(maskwork.__file__).parent
PAGE = (PACKAGE.parent / "docs" / "own_family.md").read_text()
FAMILY, MACARON = "gated:GATED", "tests.models.macaron:MACARON"


def test_a_gated_encoder_decoder_in_one_file_trains_on_a_mesh_generates_and_fine_tunes(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gated.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    own = (f"model.family={FAMILY}", "optimizer.lr=3e-3")
    launch(*tiny("t5", corpus, "one", *own)).ok()
    launch(*tiny("t5", corpus, "four", *own, "parallel.tensor=2", "parallel.pipeline=2"), ranks=4).ok()
    assert_same_run("four", "one")
    assert history("one")[-1]["loss"] < history("one")[0]["loss"]

    generate = ("The for statement", "--max-new-tokens", 4, "--json")
    refused = launch("generate", "four", *generate)
    assert refused.status == 2 and f"--family {FAMILY}" in refused.err
    cached, uncached = (
        json.loads(launch("generate", "four", *generate, "--family", FAMILY, *cache).ok().out)
        for cache in ((), ("--no-cache",))
    )
    assert cached == uncached

    examples = labelled(tmp_path / "examples.csv", 64)
    tuned = finetune("classify", "four", examples, examples, "tuned", own[0], "train.steps=120", "data.seq_len=24")
    assert tuned["best_scores"]["accuracy"] > 90


def test_a_family_with_a_key_and_a_sublayer_of_its_own_matches_one_process_and_resumes(corpus, tmp_path, monkeypatch):
    assert Path(macaron.__file__).read_text() in PAGE
    monkeypatch.chdir(tmp_path)
    own = (f"model.family={MACARON}", "model.adapter_size=10")
    mesh = ("parallel.tensor=2", "parallel.pipeline=2", "parallel.sequence=true")
    launch(*tiny("gpt", corpus, "one", *own)).ok()
    launch(*tiny("gpt", corpus, "four", *own, *mesh, "train.stop_at=3"), ranks=4).ok()
    refused = launch(*tiny("gpt", corpus, "four", own[0], "model.adapter_size=12"))
    assert refused.status == 2 and "model.adapter_size was 10, now 12" in refused.err
    launch(*tiny("gpt", corpus, "four", *own)).ok()
    assert_same_run("four", "one")
    assert open_model("four", family=MACARON).specs["blocks.2.adapter.up.weight"].shape == (10, 32)


def test_one_line_makes_a_family_built_in_and_puts_its_keys_in_the_manual(monkeypatch):
    monkeypatch.setitem(FAMILIES, "macaron", MACARON)
    assert resolve_model(ModelSettings(family="macaron", width=48), 8).adapter_size == 24
    assert "| `model.adapter_size` | `null` | Inner size of the network before attention;" in manual()
    with pytest.raises(UserError, match="'adapter_size' applies to macaron, not to gpt"):
        resolve_model(ModelSettings(family="gpt", adapter_size=8), 8)


def _longer_llama(params, config):
    *layers, head = LLAMA.layers(params, config)
    return [*layers, maskwork.layers.Block(params / "extra", config, maskwork.layers.BlockConfig()), head]


INHERITING = replace(LLAMA, layers=_longer_llama)
NAMING = replace(INHERITING, adapter=lambda config: "llama")


@pytest.mark.parametrize(("name", "message"), [("INHERITING", "no state-dict adapter of its own"), ("NAMING", "extra")])
def test_an_adapter_that_would_lose_a_part_of_the_model_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        adapter_for(resolve_model(ModelSettings(family=f"{__name__}:{name}", vocab_size=9), 8))


def test_a_familys_own_layers_take_fp8_and_decide_which_tensor_groups_fit():
    config = resolve_model(ModelSettings(family=MACARON, vocab_size=9, adapter_size=6), 8)
    give_matmul(model := build_model(config), matmul := Fp8Matmul())
    assert model.layers[1].sublayers[0].branch.up.matmul is matmul
    assert tensor_problem(config, 2) is None and "the 6 inputs of blocks.0.adapter.down" in tensor_problem(config, 4)


def test_the_manual_describes_every_public_layer():
    described = set(re.findall(r"`(\w+)[`(]", PAGE))
    assert set(layers.__all__) - described == set()


def shared_code():
    """Every node of the package outside the families' own files and the upgrades of stored runs, with its file."""
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name not in ("families", "hf") and path.name != "upgrade.py":
            yield from ((str(path.relative_to(PACKAGE)), node) for node in ast.walk(ast.parse(path.read_text())))


def test_shared_code_compares_no_familys_name():
    def names_one(node):
        return any(isinstance(part, ast.Constant) and part.value in FAMILIES for part in ast.walk(node))

    chooses = ast.Compare | ast.MatchValue | ast.Subscript
    assert [(file, node.lineno) for file, node in shared_code() if isinstance(node, chooses) and names_one(node)] == []


def test_shared_code_reads_no_familys_key_as_an_attribute():
    """A model of another family would not have it. The experts' layers take only the class that has their keys."""
    keys = {key for family in FAMILIES for key in config_class(family).model_fields} - ModelSettings.model_fields.keys()
    reads = [
        (file, node.lineno)
        for file, node in shared_code()
        if isinstance(node, ast.Attribute)
        and node.attr in (keys - ExpertsConfig.model_fields.keys() if "layers/experts/" in file else keys)
        and re.search(r"\b(model|config)$", ast.unparse(node.value))
    ]
    assert reads == []


MAY_READ = {
    "cacheable": ("inference",),
    "encoder_decoder": ("checkpoint", "planning"),
    "has_decoder": ("inference", "objectives", "tasks"),
    "has_query_stream": ("parity",),
    "learns_to_write_by_masks": ("tasks",),
    "plain_stream": ("data_pipeline", "objectives"),
    "predicts_words": (
        "api.py",
        "checkpoint",
        "data_pipeline",
        "inference",
        "objectives",
        "steps",
        "tasks",
        "training",
    ),
    "recurrent": ("inference", "launcher", "planning"),
    "splittable": ("planning",),
}


def test_a_flag_that_one_family_sets_is_read_only_where_its_subject_lies():
    """Such a flag is the family's name under another word, so each folder that branches on one is listed here."""
    specs = [get_model_spec(family) for family in FAMILIES]
    flags = {
        name
        for owners in (specs, [spec.rows for spec in specs])
        for name in dir(type(owners[0]))
        if isinstance(getattr(type(owners[0]), name), bool)
        and sum(getattr(owner, name) for owner in owners) in (1, len(owners) - 1)
    }
    readers = defaultdict(set)
    for file, node in shared_code():
        if isinstance(node, ast.Attribute) and node.attr in flags and not file.startswith(("rows/", "models/")):
            readers[node.attr].add(file.partition("/")[0])
    assert "predicts_words" in flags
    assert {name: extra for name, folders in readers.items() if (extra := folders - set(MAY_READ.get(name, ())))} == {}
