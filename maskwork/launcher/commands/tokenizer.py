"""`maskwork data extend-tokenizer`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maskwork.launcher.arguments import count_option, input_path, local_path
from maskwork.launcher.console import EncodingOption, JsonOption, print_result

if TYPE_CHECKING:
    from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer

_HELD_OUT_EVERY = 20
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")
"""What lies between spaces. Each Chinese or Japanese character counts as one."""


def extend_tokenizer(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", parser=input_path, help="A model, a run, a corpus or a tokenizer.")
    ],
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", parser=input_path, help="Text, as `data prepare` takes it.")
    ],
    add: Annotated[int, count_option(most=2**20, help="How many tokens to add.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", parser=local_path, help="The folder to write.")],
    text_field: Annotated[
        str | None, typer.Option(help="The field with the text: a name, a column's number or a template.")
    ] = None,
    encoding: EncodingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Learn further tokens from your text. To train with them, give data.tokenizer=FOLDER beside model.init_from."""
    from dataclasses import replace

    from maskwork.data_pipeline.prepare.tokenizer_sample import sample_text, with_bounded_words
    from maskwork.data_pipeline.readers import ReadOptions, find_inputs
    from maskwork.data_pipeline.tokenizer.extending import extended_tokenizer
    from maskwork.io.files import make_folder, needing_room, refuse_to_overwrite

    refuse_to_overwrite(out)
    files, old = find_inputs(inputs, exclude=out), _tokenizer_of(model)
    texts = list(sample_text(files, ReadOptions(encoding=encoding, text_field=text_field)))
    # The figures are of text that it has not learned from, unless there is too little to spare any.
    measured = texts[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
    del texts[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
    new = replace(old, backend=extended_tokenizer(old.backend, with_bounded_words(texts), add), words=())
    make_folder(out)
    with needing_room(out):
        new.publish(out)

    before, after = (_density(each, measured or texts) for each in (old, new))
    added = new.vocabulary.size - old.vocabulary.size
    result = {"out": str(out), "added": added, "size": new.vocabulary.size, "held_out": bool(measured)}
    result |= {key: {"before": before[key], "after": after[key]} for key in before}
    lines = [
        f"Added {added:,} tokens, which makes {new.vocabulary.size:,}, in {out}.",
        *(
            f"{key.replace('_', ' ').capitalize()}: {before[key]:.2f} before, {after[key]:.2f} after."
            for key in before
            if before[key]
        ),
        "That is on text that was held out." if measured else "That is on the text that it learned from.",
    ]
    print_result(result, "\n".join(lines), as_json)


def _tokenizer_of(name: str) -> "ModelTokenizer":
    """A published model's weights are not downloaded."""
    from maskwork.config.urls import is_url
    from maskwork.data_pipeline.tokenizer.loading import has_tokenizer
    from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
    from maskwork.runs import layout

    if is_url(name) or (Path(name).parent.name == layout.CHECKPOINTS and not has_tokenizer(Path(name))):
        from maskwork.runs.models import open_model

        return open_model(name).tokenizer
    return ModelTokenizer.named(name)


def _density(tokenizer: "ModelTokenizer", texts: list[str]) -> dict[str, float]:
    """Few tokens are no merit if they are unknown ones."""
    import numpy as np

    from maskwork.data_pipeline.tokenizer.encoding import encode

    ids = np.concatenate(encode(tokenizer.backend, texts))
    words = sum(len(_WORD.findall(text)) for text in texts)
    unknown = int((ids == tokenizer.vocabulary.named.get("unk", -1)).sum())
    return {
        "tokens_per_word": len(ids) / max(1, words),
        "tokens_per_character": len(ids) / sum(map(len, texts)),
        "percent_unknown": 100 * unknown / max(1, len(ids)),
    }
