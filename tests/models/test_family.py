from dataclasses import replace

from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.families import gpt
from maskwork.models.layers.block import Block
from maskwork.models.layers.embeddings import Embedding
from maskwork.models.layers.heads import LanguageHead
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.sublayers import BlockConfig
from tests.corpus import tiny
from tests.ranks import assert_same_run, history, launch


def layers(params, config):
    block = BlockConfig(pre_norm=True, rms_norm=True, attention_bias=False, causal=True, gated=True)
    head = LanguageHead(
        config, VocabParallelOutput(params, config, 0.02, "head.tokens"), norm=Norm(params / "norm", config, rms=True)
    )
    blocks = (Block(params / f"blocks.{index}", config, block) for index in range(config.layers))
    return [Embedding(params, config, normed=False), *blocks, head]


LEAN = replace(gpt.GPT, layers=layers)


def test_a_new_family_takes_one_file_and_one_line(corpus, tmp_path):
    layout = ("parallel.tensor=2", "parallel.pipeline=2")
    for name, ranks, overrides in (("one", 1, ()), ("four", 4, layout)):
        launch(
            *tiny("gpt", corpus, tmp_path / name, "model.family=tests.models.test_family:LEAN", *overrides), ranks=ranks
        ).ok()
    assert_same_run(tmp_path / "four", tmp_path / "one")
    assert history(tmp_path / "one")[-1]["loss"] < history(tmp_path / "one")[0]["loss"]
