import pytest
import torch
import transformers

import maskwork
from maskwork.checkpoint.exporting import export_model
from maskwork.config import DecodingConfig
from maskwork.inference.search import length_divisor, repeats
from tests.models.support import random_model

PROMPTS = ["The for statement", "A", "A much longer prompt, so that the others need padding around them.", ""]


@pytest.fixture(scope="module")
def exported(corpus, tmp_path_factory):
    """Random models that stop now and then, so that hypotheses end at different lengths."""
    folders = {}
    for family in ("t5", "gpt", "unilm", "xlnet", "bert"):
        saved = random_model(family, corpus, **{"version": "1.1"} if family == "t5" else {})
        read = saved.weights.read

        def eager_to_stop(name, box, read=read):
            values = read(name, box)
            if name.endswith("tokens"):
                values[[1, 5]] *= 2.5
            return values

        saved.weights.read = eager_to_stop
        export_model(saved, folders.setdefault(family, tmp_path_factory.mktemp(family)))
    return folders


@pytest.mark.parametrize("family", ["t5", "gpt"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beams": 3},
        {"beams": 4, "length_penalty": 2.0, "early_stopping": True},
        {"beams": 2, "length_penalty": 0.0},
        {"beams": 2, "no_repeat_ngram": 2},
    ],
    ids=str,
)
def test_search_gives_what_transformers_gives(family, settings, exported):
    model = getattr(
        transformers, "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModelForCausalLM"
    ).from_pretrained(exported[family])
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported[family])
    expected = []
    names = {"beams": "num_beams", "no_repeat_ngram": "no_repeat_ngram_size"}
    for prompt in PROMPTS[:3]:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(
            **inputs, max_new_tokens=9, **{names.get(key, key): value for key, value in settings.items()}
        )[0]
        expected.append(
            tokenizer.decode(output[0 if family == "t5" else inputs.input_ids.shape[1] :], skip_special_tokens=True)
        )
    assert maskwork.load(exported[family]).generate(PROMPTS[:3], max_new_tokens=9, **settings) == expected


@pytest.mark.parametrize("family", ["t5", "gpt", "unilm", "xlnet"])
@pytest.mark.parametrize("settings", [{}, {"beams": 3}, {"temperature": 1.0, "top_p": 0.9}], ids=str)
def test_neither_the_cache_nor_the_batch_changes_an_output(family, settings, exported):
    model = maskwork.load(exported[family])
    together = model.generate(PROMPTS, max_new_tokens=8, **settings)
    assert any(together) and together == model.generate(PROMPTS, max_new_tokens=8, cache=False, rows=1, **settings)


def test_xlnet_generates_from_its_query_stream(exported):
    model = transformers.AutoModelForCausalLM.from_pretrained(exported["xlnet"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported["xlnet"])
    ids = tokenizer(PROMPTS[0], add_special_tokens=False).input_ids
    for _ in range(4):
        last = torch.nn.functional.one_hot(torch.tensor([[len(ids)]])).float()
        ids.append(
            int(
                model(
                    torch.tensor([[*ids, 0]]), perm_mask=last.expand(1, len(ids) + 1, -1), target_mapping=last
                ).logits.argmax()
            )
        )
    assert maskwork.load(exported["xlnet"]).generate(PROMPTS[:1], max_new_tokens=4) == [
        tokenizer.decode(ids[-4:], skip_special_tokens=True)
    ]


def test_sampling_follows_its_seed_and_narrows_to_greedy(exported):
    model = maskwork.load(exported["gpt"])
    first, again, other = (model.generate(PROMPTS, temperature=2, seed=seed, max_new_tokens=6) for seed in (1, 1, 2))
    assert first == again != other
    assert model.generate(PROMPTS, temperature=2, top_k=1, max_new_tokens=6) == model.generate(
        PROMPTS, max_new_tokens=6
    )


def test_the_published_length_divisor_and_exempt_trigrams():
    assert length_divisor(10, DecodingConfig(length_style="gnmt", length_penalty=0.6)) == pytest.approx(1.732862)
    assert repeats([1, 2, 3, 1, 2, 9, 1, 2], 3, ()) == [3, 9] and repeats([1, 2, 3, 1, 2, 9, 1, 2], 3, {9}) == [3]


def test_one_line_per_input_and_clear_refusals(exported, tmp_path, cli):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS) + "\n")
    assert cli("generate", exported["gpt"], "--input", tmp_path / "in.txt", "--temperature", 9).out.count("\n") == 4
    for arguments, message in (
        ((exported["bert"], "x"), "needs a language model"),
        ((exported["gpt"],), "Give the inputs"),
        ((exported["gpt"], "x", "--max-new-tokens", 999), "too few"),
    ):
        result = cli("generate", *arguments)
        assert result.status == 2 and message in result.err


def test_an_option_of_beams_without_beams_is_named(exported, cli):
    command = ("generate", exported["gpt"], "x", "--max-new-tokens=1", "--length-penalty=2")
    assert "no effect without two or more beams: length_penalty." in cli(*command).err
    assert "no effect" not in cli(*command, "--beams=2").err
    with pytest.raises(maskwork.UserError, match=r"`texts\[1\]` is nan"):
        maskwork.load(exported["gpt"]).generate(["x", float("nan")])


def test_t5_translates(hub, cli):
    hub("google-t5/t5-small")
    assert (
        cli("generate", "google-t5/t5-small", "translate English to French: The house is wonderful.", "--beams", 4).out
        == "La maison est merveilleuse.\n"
    )
