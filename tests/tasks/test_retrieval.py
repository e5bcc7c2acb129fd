"""`finetune embed` and `evaluate retrieval`, and models of sentence-transformers as a start."""

import json
import random
import shutil

import numpy as np
import pytest

import maskwork
from maskwork.errors import UserError
from tests.embedders import pairs, source, written
from tests.ranks import history, launch
from tests.recipes import settings_of
from tests.variants import varied_table

RECORDS = pairs(96, lambda number: number % 2)


def scores_of(cli, model, file, *arguments):
    ended = cli("evaluate", "retrieval", model, "--data", file, *arguments, "--json")
    assert ended.status == 0, ended.err
    return json.loads(ended.out)


@pytest.fixture(scope="module")
def backbone(trained, tmp_path_factory):
    maskwork.load(trained("bert")).export(out := tmp_path_factory.mktemp("backbone") / "export")
    return out


def amend_json(path, values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def saved_by_sentence_transformers(backbone, out, pooling="mean", dense=False):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [modules.Transformer(str(backbone), max_seq_length=12), modules.Pooling(32, pooling, include_prompt=False)]
    steps += [modules.Dense(32, 8)] * dense
    model = SentenceTransformer(modules=steps, prompts={"query": "ask: ", "document": "find: "}, device="cpu")
    model.save(str(out), create_model_card=False)
    return model


@pytest.mark.slow
def test_from_a_file_to_the_scores_that_sentence_transformers_gives_the_export(backbone, cli, tmp_path):
    """With default settings. Some queries have two documents."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    records = RECORDS + [RECORDS[n] | {"document": RECORDS[n + 1]["document"]} for n in range(0, 40, 2)]
    file, run, export = written(tmp_path / "pairs.jsonl", records), tmp_path / "run", tmp_path / "export"
    ended = cli("finetune", "embed", backbone, "--train", file, "--valid", file, "--out", run, "--json")
    assert ended.status == 0, ended.err
    assert cli("export", run, "--out", export).status == 0

    relevant = {x["query"]: {y["document"] for y in records if y["query"] == x["query"]} for x in records}
    corpus = {text: text for record in records for text in (record["document"], *record["hard"])}
    evaluator = InformationRetrievalEvaluator({query: query for query in relevant}, corpus, relevant, write_csv=False)
    theirs = evaluator(SentenceTransformer(str(export), device="cpu"))
    for ours in (json.loads(ended.out)["best_scores"], scores_of(cli, export, file)):
        for name in ("recall_at_1", "recall_at_10", "ndcg_at_10"):
            assert ours[name] == pytest.approx(100 * theirs["cosine_" + name.replace("_at_", "@")], abs=1e-4)
    assert 0 < theirs["cosine_ndcg@10"] < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "prompts"),
    [
        ("cls", {"prompts": {"query": "ask: ", "document": "find: "}}),
        ("mean", {"prompts": {"topic": "about: ", "passage": "find: "}, "default_prompt_name": "topic"}),
    ],
)
def test_python_and_the_command_give_the_vectors_of_sentence_transformers(pooling, prompts, backbone, cli, tmp_path):
    from sentence_transformers import SentenceTransformer

    saved_by_sentence_transformers(backbone, folder := tmp_path / "model", pooling)
    amend_json(folder / "config_sentence_transformers.json", prompts)
    theirs, ours = SentenceTransformer(str(folder), device="cpu"), maskwork.load(folder)
    texts = [record["document"] for record in RECORDS[:8]]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    for prompt, encode in ((None, theirs.encode), ("query", theirs.encode_query), ("document", theirs.encode_document)):
        files = ("--input", tmp_path / "texts.txt", "--out", out := tmp_path / f"{prompt}.npy")
        assert cli("embed", folder, *files, *(["--prompt", prompt] if prompt else [])).status == 0
        for vectors in (np.load(out), ours.embed(texts, prompt=prompt)):
            np.testing.assert_allclose(vectors, encode(texts), atol=1e-5)


def test_an_embedder_that_was_saved_anew_keeps_its_files_and_is_refused_where_they_ask_for_more(backbone, tmp_path):
    shutil.copytree(backbone, folder := tmp_path / "model")
    amend_json(folder / "config.json", {"maskwork": {"objective": {"name": "contrastive", "pooling": "first"}}})
    maskwork.load(folder).export(export := tmp_path / "export")
    assert maskwork.load(export).embed(["a text"]).norm().item() == pytest.approx(1)

    amend_json(export / "config_sentence_transformers.json", {"truncate_dim": 8})
    amend_json(export / "sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}})
    maskwork.load(export).export(again := tmp_path / "again")
    with pytest.raises(UserError, match="has truncate_dim and a chat template around each text"):
        maskwork.load(again).embed(["a text"])
    assert maskwork.load(again).embed(["a text"], pool="mean").shape == (1, 32)


@pytest.mark.slow
def test_a_model_of_sentence_transformers_keeps_its_pooling_prompts_and_length(backbone, cli, tmp_path):
    saved_by_sentence_transformers(backbone, tmp_path / "model", "cls")
    values = {"model": {"init_from": str(tmp_path / "model")}, "data": {"train": [source("absent")]}}
    settings = settings_of(values | {"objective": {"name": "contrastive", "document_prompt": ""}})
    kept = {"pooling": "first", "query_prompt": "ask: ", "document_prompt": "", "pool_prompt": False}
    assert kept.items() <= settings.objective.model_dump().items() and settings.data.seq_len == 12

    saved_by_sentence_transformers(backbone, tmp_path / "dense", dense=True)
    file = written(tmp_path / "pairs.jsonl", RECORDS)
    refused = cli("evaluate", "retrieval", tmp_path / "dense", "--data", file)
    assert refused.status == 2 and "a step Dense" in refused.err
    assert scores_of(cli, tmp_path / "dense", file, "objective.pooling=first") == scores_of(
        cli, tmp_path / "model", file
    )


def test_tables_and_line_aligned_files_hold_the_same_pairs(backbone, cli, tmp_path):
    records = [{key: record[key] for key in ("query", "document")} for record in RECORDS[:30]]
    expected = scores_of(cli, backbone, written(tmp_path / "pairs.jsonl", records))
    for seed in range(4):
        rows = [["query", "document"], *(list(record.values()) for record in records)]
        (table := tmp_path / "pairs.csv").write_bytes(varied_table(rows, random.Random(seed)))
        assert scores_of(cli, backbone, table) == expected
    for side in ("query", "document"):
        (tmp_path / side).write_text("".join(record[side] + "\n" for record in records))
    assert scores_of(cli, backbone, tmp_path / "query", "--target", tmp_path / "document") == expected
    named = [{"anchor": x["query"], "positive": x["document"], "negative_1": x["query"]} for x in records]
    file = written(tmp_path / "named.jsonl", named)
    assert scores_of(cli, backbone, file)["recall_at_1"] == 0 < expected["ndcg_at_10"]  # Each query finds itself.
    assert scores_of(cli, backbone, file, "task.negatives=[]") == expected
    del named[0]["negative_1"]
    assert scores_of(cli, backbone, written(file, named))["recall_at_1"] <= 100 / len(named) < expected["recall_at_1"]


def test_a_file_of_graded_pairs_is_taken_for_matches_only_if_the_user_says_so(backbone, cli, tmp_path):
    graded = [{"Sentence1": x["query"], "Sentence2": x["document"], "Label": len(x["hard"])} for x in RECORDS[:8]]
    command = ("evaluate", "retrieval", backbone, "--data", written(tmp_path / "graded.jsonl", graded))
    refused = cli(*command)
    assert refused.status == 2 and "differ in their label" in refused.err
    assert cli(*command, *refused.err.rstrip(".\n").split()[-2:]).status == 0


@pytest.mark.slow
def test_fine_tuning_under_a_pipeline_resumes_and_scores_as_one_process(backbone, tmp_path):
    file = written(tmp_path / "pairs.jsonl", RECORDS)

    def command(out):
        settings = ("batch.global_size=16", "task.epochs=1", "train.valid_every=2", "monitoring.port=0")
        return "finetune", "embed", backbone, "--train", file, "--valid", file, "--out", tmp_path / out, *settings

    launch(*command("alone"), "objective.scale=5").ok()
    launch(*command("ranks"), "objective.scale=5", "parallel.pipeline=2", "train.stop_at=2", ranks=2).ok()
    launch(*command("ranks")).ok()
    for got, expected in zip(history(tmp_path / "ranks"), history(tmp_path / "alone"), strict=True):
        assert got["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        assert got.get("scores", {}) == pytest.approx(expected.get("scores", {}), abs=0.5)  # Near ties may flip.
