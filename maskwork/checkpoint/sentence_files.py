"""The files by which sentence-transformers knows how a model pools and what prompts it takes: read, and written."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from maskwork.config.methods.embedder import ContrastiveSettings, Embedder, Pooling
from maskwork.objectives.contrastive import SentenceModel

if TYPE_CHECKING:
    from maskwork.checkpoint.saved_model import SavedModel

_MODES: dict[Pooling, tuple[str, str]] = {
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "first": ("cls", "pooling_mode_cls_token"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
"""Each pooling's name there, and its flag in the older form, which every version reads."""
_STEPS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
"""With their folders."""
_UNSUPPORTED = ("do_lower_case", "processing_kwargs", "query_length", "document_length", "truncate_dim")
"""Its options that change a vector if they are set."""


def sentence_model_of(saved: "SavedModel") -> SentenceModel | None:
    """As it was trained here, or as its files say. An export's files count: they may have been saved anew."""
    record, own = saved.training, None
    if record.objective and record.embeds:
        length = record.task.max_length if record.task else record.seq_len
        own = SentenceModel(ContrastiveSettings.of(record.objective).embedder, length)
    if saved.run_config:
        return own or (None if record.task else _read(saved.source_files().files.get))
    found = _read(lambda name: path.read_bytes() if (path := saved.folder / name).is_file() else None)
    return found if found and (found.embedder.pooling or not own) else own


def sentence_files(model: SentenceModel, width: int) -> dict[str, Any]:
    """The content of each JSON file, by its name."""
    embedder = model.embedder
    steps = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{step}"}
        for index, (step, path) in enumerate(_STEPS.items())
    ]
    flags = {flag: ours == embedder.pooling for ours, (_, flag) in _MODES.items()}
    prompts = {"query": embedder.query_prompt, "document": embedder.document_prompt}
    return {
        "modules.json": steps,
        "1_Pooling/config.json": {"word_embedding_dimension": width, **flags, "include_prompt": embedder.pool_prompt},
        "sentence_bert_config.json": {"max_seq_length": model.max_length, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": prompts, "similarity_fn_name": "cosine"},
    }


def _read(content_of: Callable[[str], bytes | None]) -> SentenceModel | None:
    """From a model's files, by their names. Damaged ones are refused only where they are needed."""

    def settings(file: str) -> Any:
        return json.loads(content_of(file) or "{}")

    try:
        if not (steps := {each["type"].rpartition(".")[2]: each["path"] for each in settings("modules.json")}):
            return None
        pools, reads = settings(f"{steps.get('Pooling')}/config.json"), settings("sentence_bert_config.json")
        modes = pools.get("pooling_mode") or [key for key in pools if key.startswith("pooling_mode_") and pools[key]]
        modes = [modes] if isinstance(modes, str) else modes
        pooling = next((ours for ours, names in _MODES.items() if len(modes) == 1 and modes[0] in names), None)
        general = settings("config_sentence_transformers.json")
        prompts = general.get("prompts") or {}
        names = ("query", "document", general.get("default_prompt_name"))
        query, document, default = (prompts.get(name) or "" for name in names)  # None of them stands in for another.
        includes = pools.get("include_prompt", True)
        embedder = Embedder(pooling=pooling, query_prompt=query, document_prompt=document, pool_prompt=includes)
        others = [f"a step {step}" for step in steps if step not in _STEPS]
        others += [f"the pooling {modes or 'of a file that is missing'}"] * (pooling is None)
        others += [option for option in _UNSUPPORTED if (reads | general).get(option)]
        others += ["a chat template around each text"] * ("message" in reads.get("modality_config", ()))
        length = reads.get("max_seq_length") or settings("tokenizer_config.json").get("model_max_length")
        length = int(length) if length and length < 2**31 else None  # A huge one stands for none.
        return SentenceModel(embedder, length, "Normalize" in steps, " and ".join(others) or None, default)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return SentenceModel(Embedder(), unsupported=f"files that cannot be read ({error!s:.80})")
