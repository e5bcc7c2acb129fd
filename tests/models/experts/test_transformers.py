"""Mixtral, Qwen3-MoE and OLMoE: in, trained and out again, beside transformers. And dense models given experts."""

import functools
import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import maskwork
from maskwork.checkpoint.exporting import export_model
from maskwork.checkpoint.hf import export_problem
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.errors import UserError
from maskwork.model_parallel.param_spec import Box
from maskwork.parity.checks import align
from maskwork.runs.models import open_model
from tests.checkpoint.published import WITH_EXPERTS, publish
from tests.checkpoint.support import edit_config, edit_weights, weights_of
from tests.journeys.support import json_lines, sentences
from tests.marks import slow
from tests.models.support import random_model
from tests.ranks import history, launch

IDS = torch.arange(5, 45)[None] % 17 + 3
TEXT = "The ship sails north, and the crew rows slowly up the river."
MODELS = {
    **{name: (name, "ForCausalLM", {}) for name in WITH_EXPERTS},
    "window": ("Mixtral", "ForCausalLM", {"sliding_window": 5, "num_experts_per_tok": 1, "intermediate_size": 20}),
    "classifier": ("Mixtral", "ForSequenceClassification", {"pad_token_id": 0}),
    "dense-layers": (
        *("Qwen3Moe", "ForCausalLM"),
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": True}
        | {"head_dim": 8, "use_sliding_window": True, "sliding_window": 6, "tie_word_embeddings": True},
    ),
    "both-ways": ("Olmoe", "ForCausalLM", {"is_causal": False, "norm_topk_prob": True, "num_experts_per_tok": 3}),
}


def opened(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_transformers_and_leaves_as_it_came(name, tmp_path, caplog):
    architecture, kind, options = MODELS[name]
    saved = open_model(source := publish(tmp_path / "source", architecture, kind, **options))
    checks = list(align(saved, steps=2))
    assert len(checks) == 7 and [check for check in checks if not check.passed] == []
    assert next(check for check in checks if check.name == "gradients").difference < 1e-4
    assert "Ignoring" not in caplog.text
    export_model(saved, export := tmp_path / "export")
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (export, source)), rtol=0, atol=0)
    torch.testing.assert_close(opened(export)(IDS).logits, opened(source)(IDS).logits)


def test_files_with_stacked_experts_are_read_by_boxes_too(tmp_path):
    expected = weights_of(publish(tmp_path, "Mixtral", "ForCausalLM"))
    stacked = {name: tensor.clone() for name, tensor in opened(tmp_path).state_dict().items()}
    save_file(stacked, tmp_path / "stacked")
    (tmp_path / "stacked").replace(tmp_path / "model.safetensors")
    torch.testing.assert_close(weights_of(tmp_path), expected, rtol=0, atol=0)
    name, box = "blocks.1.feed_forward.experts.contract", Box(1, 2, 37, 101)
    assert torch.equal(open_model(tmp_path).read(name, box), expected[name].flatten(1)[box.slices()])


@pytest.mark.parametrize(
    ("options", "change", "cause"),
    [
        ({"clip_qkv": 8.0}, dict, "clip_qkv"),
        ({"num_experts": 5}, dict, "lacks the tensor model.layers.0.mlp.experts.4.gate_proj.weight"),
        ({"num_experts": 3}, dict, "the configuration implies"),
        ({"num_experts_per_tok": 5}, dict, "cannot go to 5 of 4 experts"),
        (
            {},
            lambda tensors: tensors | {"model.layers.1.mlp.experts.2.up_proj.weight": torch.ones(3, 16)},
            r"\(3, 16\)",
        ),
    ],
)
def test_files_that_cannot_be_followed_are_refused(options, change, cause, tmp_path):
    edit_config(publish(tmp_path, "Olmoe", "ForCausalLM"), **options)
    edit_weights(tmp_path, change)
    with pytest.raises(UserError, match=cause):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("modernbert", {}, "no class for a modernbert with experts"),
        ("llama", {"dense_layers": [0]}, "model.dense_layers"),
        ("llama", {"rescale_routing": False}, "model.rescale_routing=false"),
        ("llama", {"qk_norm": True, "qkv_bias": True}, "model.qkv_bias"),
        ("llama", {"qk_norm": "across_heads", "window": 4}, "model.window"),
        ("llama", {"qk_norm": "across_heads", "head": "classify", "labels": ["a", "b"]}, "a classifier"),
    ],
)
def test_a_model_that_transformers_lacks_is_not_exported(family, settings, cause, corpus, tmp_path):
    saved = random_model(family, corpus, experts=4, **settings)
    assert cause in export_problem(saved.config)
    with pytest.raises(UserError, match=cause):
        export_model(saved, tmp_path / "export")
    assert not list(tmp_path.iterdir())


def keep_the_rows(file, rank):
    batches = Mixture.batches

    def keeping(self, *arguments, **options):
        kept = []
        for batch in batches(self, *arguments, **options):
            kept.append(list(batch.examples))
            file.write_bytes(pickle.dumps(kept))
            yield batch

    Mixture.batches = keeping


def losses_in_transformers(model, rows, loads):
    """Each document goes through the model alone. `loads` are each layer's assignments in the step before, if any."""
    logits, of_routers = [], []
    for row in rows:
        ids = torch.tensor(row.inputs.ids, dtype=torch.long)[None]
        documents = torch.tensor(np.broadcast_to(row.inputs.document, ids.shape[1]))
        lengths = documents.unique_consecutive(return_counts=True)[1].tolist()
        outputs = [model(document, output_router_logits=True) for document in ids.split(lengths, 1)]
        logits.append(torch.cat([output.logits[0] for output in outputs])[row.targets])
        of_routers += [output.router_logits for output in outputs]
    labels = torch.tensor(np.concatenate([row.labels for row in rows]), dtype=torch.long)
    layers, experts, k = [torch.cat(each) for each in zip(*of_routers, strict=True)], 4, 2
    if loads:
        balance = [experts * (load / load.sum()) @ x.softmax(1).mean(0) for load, x in zip(loads, layers, strict=True)]
    else:
        balance = [load_balancing_loss_func((x,), experts, k) / k for x in layers]
    terms = {
        "target": torch.nn.functional.cross_entropy(torch.cat(logits), labels, ignore_index=-1),
        "balance": torch.stack(balance).mean(),
        "router_z": torch.stack(layers).logsumexp(2).square().mean(),
    }
    return terms, [x.topk(k).indices.flatten().bincount(minlength=experts) for x in layers]


@pytest.mark.parametrize("architecture", ["Olmoe", slow("Mixtral"), slow("Qwen3Moe")])
def test_a_run_has_the_losses_and_weights_of_a_plain_loop(architecture, tmp_path):
    source = publish(tmp_path / "source", architecture, "ForCausalLM", router_aux_loss_coef=0.5, pad_token_id=None)
    text = json_lines(tmp_path / "text.jsonl", [{"text": text} for text in sentences(300, words=3)])
    (tmp_path / "run.yaml").write_text(
        f"model: {{init_from: {source}, router_z_loss: 0.1}}\ndata: {{train: {text}, seq_len: 24, workers: 0}}\n"
        "batch: {global_size: 4, micro_size: 1}\ntrain: {steps: 3, valid_every: 0}\nmonitoring: {port: 0}\n"
        "optimizer: {name: sgd, lr: 0.1, warmup: 0, schedule: constant, clip: 0, weight_decay: 0}\n"
    )
    keep = functools.partial(keep_the_rows, tmp_path / "rows")
    launch("train", tmp_path / "run.yaml", f"out={tmp_path / 'run'}", before=keep).ok()

    model, loads, lines = opened(source), None, history(tmp_path / "run")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for line, rows in zip(lines, pickle.loads((tmp_path / "rows").read_bytes())[:3], strict=True):
        terms, loads = losses_in_transformers(model, rows, loads)
        assert line["loss_terms"] == pytest.approx({name: term.item() for name, term in terms.items()}, rel=1e-4)
        assert list(line["expert_load_max"].values()) == pytest.approx([4 * int(n.max()) / int(n.sum()) for n in loads])
        optimizer.zero_grad()
        (terms["target"] + 0.5 * terms["balance"] + 0.1 * terms["router_z"]).backward()
        optimizer.step()
    maskwork.load(tmp_path / "run").export(tmp_path / "export")
    torch.testing.assert_close(opened(tmp_path / "export").state_dict(), model.state_dict(), atol=1e-5, rtol=1e-4)


def test_it_writes_and_embeds_as_transformers_does(tmp_path):
    source = publish(tmp_path, "Olmoe", "ForCausalLM")
    ours, theirs, tokenizer = maskwork.load(source), opened(source), transformers.AutoTokenizer.from_pretrained(source)
    texts = [TEXT, "a river"]
    written, vectors = ours.generate(texts, max_new_tokens=6), ours.embed(texts)
    for index, text in enumerate(texts):
        ids = tokenizer(text, return_tensors="pt").input_ids
        continued = theirs.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert written[index] == tokenizer.decode(continued, skip_special_tokens=True)
        torch.testing.assert_close(vectors[index], theirs.model(ids)[0][0].mean(0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "kind", "layout", "exported_as"),
    [
        ("Llama", "ForCausalLM", (), "mixtral"),
        slow("Qwen3", "ForCausalLM", ("model.dense_layers=[0]", "parallel.tensor=2"), "qwen3_moe"),
        slow("ModernBert", "ForMaskedLM", ("parallel.zero=3",), None),
    ],
)
def test_an_upcycled_model_starts_with_its_parents_logits(architecture, kind, layout, exported_as, text_file, tmp_path):
    source, run = publish(tmp_path / "source", architecture, kind), tmp_path / "run"
    settings = (f"model.init_from={source}", "model.experts=5", f"data.train={text_file}", f"out={run}", *layout)
    still = ("optimizer.lr=1e-12", "train.steps=1", "train.valid_batches=1", "batch.global_size=2", "data.seq_len=32")
    (tmp_path / "run.yaml").write_text("monitoring: {port: 0}\n")
    ended = launch("train", tmp_path / "run.yaml", *settings, *still, ranks=2 if layout else 1).ok()
    assert ("`maskwork export` will refuse" in ended.err) == (exported_as is None)
    ids = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    expected = opened(source)(ids).logits[0]
    torch.testing.assert_close(maskwork.load(run).logits([TEXT])[0], expected, atol=1e-4, rtol=1e-4)
    if exported_as:
        maskwork.load(run).export(tmp_path / "export")
        model = opened(tmp_path / "export")
        assert model.config.model_type == exported_as
        torch.testing.assert_close(model(ids).logits[0], expected, atol=1e-4, rtol=1e-4)
