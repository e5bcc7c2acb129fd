"""The tokenizer of another program's model, as transformers loads it, and the conventions that come with it."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from maskwork.data_pipeline.tokenizer.roles import ROLES, declare_roles
from maskwork.errors import UserError
from maskwork.io.files import read_json
from maskwork.io.memo import remembered

logger = logging.getLogger(__name__)

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
"""Beside any of these, tokenizer.json alone does not say what the ids are."""
DESCRIBING = (".json", ".txt", ".model", ".jinja")
"""What the files of configurations and tokenizers end in."""
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id")
GENERATION_DEFAULTS: dict[str, Any] = {
    "max_length": 20,
    "min_length": 0,
    "num_beams": 1,
    "early_stopping": False,
    "length_penalty": 1.0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "num_return_sequences": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    **dict.fromkeys(("output_scores", "return_dict_in_generate", "remove_invalid_values"), False),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens")),
}
"""The generation settings that older models keep in config.json, each with the value at which it does nothing."""
PROBES = (
    "The house is wonderful.",
    "Naïve café-goers don't pay $3.50, do they? No!",
    "滚滚长江东逝水，浪花淘尽英雄。",
    "Привет, мир 🙂",
)
"""Texts on which two tokenizers are compared."""

# The `model_type` of BERT's and UniLM's first files, for which transformers has no tokenizer to load.
_TYPES_WITHOUT_A_CLASS = (None, "unilm")
_OWN_NAMES = re.compile(r"token|vocab|merges|config|\.model$|\.jinja$")
# The settings of a tokenizer in transformers that tokenizer.json has no place for.
_ATTRIBUTES = (
    *("model_input_names", "model_max_length", "padding_side", "truncation_side"),
    *("split_special_tokens", "clean_up_tokenization_spaces", "chat_template"),
)


class Conventions(BaseModel):
    """How a published model wants its text laid out and written. It is handed on to runs and to exports."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    template: tuple[str, str]
    """As `ModelSpec.template`, with ids in place of roles."""
    tokenizer_config: dict[str, Any]
    token_ids: dict[str, int | list[int] | None]
    """Those in its config.json."""
    generation_config: dict[str, Any]
    longest_row: int | None = None
    """The max_position_embeddings of its config.json. With rotary positions, no tensor shows it."""
    trimming: dict[str, bool] | None = None
    """The arguments of a `ByteLevel` post-processor, if a token's offsets leave out its leading space."""


def load_published(folder: Path) -> tuple[Tokenizer, Conventions]:
    """The tokenizer in a folder, with its roles declared. No code of the folder's is run.

    Importing transformers takes as long as the rest of a short command, so what it makes of these files is kept.
    """
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}

    def described() -> str:
        tokenizer, conventions = _converted(folder, config)
        return f"{json.dumps(conventions.model_dump())}\n{tokenizer.to_str()}"

    try:
        if _is_cased_vocabulary(folder) and config.get("model_type") not in _TYPES_WITHOUT_A_CLASS:
            logger.warning(
                "The vocabulary of %s has capitals, but text is lower-cased, as in transformers. To keep its case, "
                'add a tokenizer_config.json that holds {"do_lower_case": false}.',
                folder,
            )
        conventions, _, tokenizer = remembered("tokenizers", _inputs(folder), described).partition("\n")
        return Tokenizer.from_str(tokenizer), Conventions.model_validate(json.loads(conventions))
    except Exception as error:  # each tokenizer class has its own kinds
        raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error


def _inputs(folder: Path) -> Iterator[bytes]:
    """All that `_converted` depends on: the libraries, our own code, and the folder's files but for its weights."""
    yield from (version(library).encode() for library in ("transformers", "tokenizers"))
    yield from (Path(__file__).with_name(code).read_bytes() for code in ("published.py", "roles.py"))
    for file in sorted((*folder.iterdir(), *folder.glob("additional_chat_templates/*"))):
        if file.suffix in DESCRIBING and file.is_file():
            yield os.fsencode(file.relative_to(folder))
            details = file.stat()  # A corpus may lie beside the tokenizer, and is not read.
            is_its_own = _OWN_NAMES.search(file.name) and details.st_size < 2**27
            yield file.read_bytes() if is_its_own else f"{details.st_size} {details.st_ctime_ns}".encode()


def _is_cased_vocabulary(folder: Path) -> bool:
    """Whether it has a vocab.txt with capitals, and no settings to say what to do with them."""
    is_bare = (folder / "vocab.txt").is_file() and not (folder / "tokenizer_config.json").is_file()
    return is_bare and b"A" in (folder / "vocab.txt").read_bytes().splitlines()


def _converted(folder: Path, config: Mapping[str, Any]) -> tuple[Tokenizer, Conventions]:
    loaded = _load_with_transformers(folder, config)
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"{type(loaded).__name__} has no form that the tokenizers library runs.")
    tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    declare_roles(tokenizer, _roles(loaded, config))
    if any(
        tokenizer.encode(text).ids != loaded.encode(text, add_special_tokens=False, verbose=False) for text in PROBES
    ):
        raise ValueError(f"{type(loaded).__name__} gives other ids than its tokenizer.json describes.")
    settings = {key: value for key in _ATTRIBUTES if (value := getattr(loaded, key)) is not None}
    settings |= loaded.special_tokens_map | {"extra_special_tokens": list(map(str, loaded.extra_special_tokens))}
    return tokenizer, Conventions(
        template=(_template(loaded, 1), _template(loaded, 2)),
        tokenizer_config=settings,
        token_ids={key: config[key] for key in TOKEN_IDS if key in config},
        generation_config=_generation_config(folder, config),
        longest_row=config.get("max_position_embeddings"),
        trimming=_trimming(loaded.backend_tokenizer),
    )


def converted_sentencepiece(path: Path) -> Tokenizer:
    """A SentencePiece model that stands alone, with the ids that SentencePiece itself gives."""
    import sentencepiece
    from sentencepiece import sentencepiece_model_pb2

    try:
        processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        proto = sentencepiece_model_pb2.ModelProto.FromString(processor.serialized_model_proto())  # type: ignore[attr-defined]
        if proto.trainer_spec.model_type not in (proto.trainer_spec.UNIGRAM, proto.trainer_spec.BPE):
            raise ValueError("it is neither a Unigram nor a BPE")
    except Exception as error:  # sentencepiece and protobuf each have their own kinds
        raise UserError(f"{path} is not a SentencePiece model that can be used: {error}.") from error
    pieces, rules = [(each.piece, each.score) for each in proto.pieces], proto.normalizer_spec
    unknown, byte_fallback = processor.unk_id(), proto.trainer_spec.byte_fallback
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        tokenizer = Tokenizer(models.Unigram(pieces, unknown, byte_fallback))
    else:
        ids = {piece: index for index, (piece, _) in enumerate(pieces)}
        ordinary = sorted((each for each in proto.pieces if each.type == each.NORMAL), key=lambda each: -each.score)
        cuts = ((each.piece[:at], each.piece[at:]) for each in ordinary for at in range(1, len(each.piece)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        options = {"unk_token": pieces[unknown][0], "fuse_unk": True, "byte_fallback": byte_fallback}
        tokenizer = Tokenizer(models.BPE(ids, merges, **options))
    cleaning: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        cleaning.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        leading = "" if rules.add_dummy_prefix else r"\A +|"
        cleaning.append(normalizers.Replace(Regex(leading + r" +\z|(?<= ) +"), ""))
    elif rules.add_dummy_prefix:  # Metaspace puts no space before a space
        cleaning.append(normalizers.Replace(Regex(r"\A "), "  "))
    tokenizer.normalizer = normalizers.Sequence(cleaning)
    spaces: dict[str, Any] = {"prepend_scheme": "first" if rules.add_dummy_prefix else "never", "split": False}
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(**spaces)
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(**spaces)])
    tokenizer.add_special_tokens([each.piece for each in proto.pieces if each.type in (each.CONTROL, each.UNKNOWN)])
    tokenizer.add_tokens([each.piece for each in proto.pieces if each.type == each.USER_DEFINED])
    roles = {"unk": unknown, "bos": processor.bos_id(), "eos": processor.eos_id(), "pad": processor.pad_id()}
    declare_roles(tokenizer, {role: index for role, index in roles.items() if index >= 0})
    if any(tokenizer.encode(text).ids != processor.encode(text) for text in PROBES):
        raise UserError(f"{path} has rules that cannot be followed. Load it with transformers, and save it from there.")
    return tokenizer


def _load_with_transformers(folder: Path, config: Mapping[str, Any]) -> Any:
    import transformers

    described = (folder / "tokenizer_config.json").is_file()
    if "auto_map" in (read_json(folder / "tokenizer_config.json") if described else {}):
        raise ValueError("its auto_map names code of its own, which is never run.")
    if not described and (folder / "vocab.txt").is_file() and config.get("model_type") in _TYPES_WITHOUT_A_CLASS:
        return transformers.BertTokenizer.from_pretrained(folder, do_lower_case=not _is_cased_vocabulary(folder))
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _roles(loaded: Any, config: Mapping[str, Any]) -> dict[str, int]:
    """The tokenizer's special tokens. Where it names no end or padding, config.json may name one of them."""
    special = [index for index, token in loaded.added_tokens_decoder.items() if token.special]
    roles = {role: config[key] for role in ("eos", "pad") if config.get(key := f"{role}_token_id") in special}
    return roles | {role: index for role in ROLES if (index := getattr(loaded, f"{role}_token_id")) is not None}


def _template(loaded: Any, num_texts: int) -> str:
    """The special tokens and token types that transformers puts around one text or two."""
    row = loaded(*[PROBES[0]] * num_texts, return_special_tokens_mask=True)
    types = row.get("token_type_ids", [0] * len(row["input_ids"]))
    pieces: list[str] = []
    for token, added, text, kind in zip(
        row["input_ids"], row["special_tokens_mask"], row.sequence_ids(), types, strict=True
    ):
        piece = f"{{{token}}}:{kind}" if added else f"${'AB'[text]}:{kind}"
        if added or piece not in pieces:
            pieces.append(piece)
    if [piece[:2] for piece in pieces if piece.startswith("$")] != ["$A", "$B"][:num_texts]:
        raise ValueError(f"its template is '{' '.join(pieces)}', which does not hold each text once and in order.")
    return " ".join(pieces)


def _trimming(tokenizer: Tokenizer) -> dict[str, bool] | None:
    processor = json.loads(tokenizer.post_processor.__getstate__()) if tokenizer.post_processor else {}
    for step in processor.get("processors", [processor]):
        if step.get("trim_offsets"):
            return {"trim_offsets": True, "add_prefix_space": step["add_prefix_space"]}
    return None


def _generation_config(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    if (folder / "generation_config.json").is_file():
        return read_json(folder / "generation_config.json")
    keys = [key for key in (*TOKEN_IDS, *GENERATION_DEFAULTS) if key != "sep_token_id"]
    return {key: config[key] for key in keys if config.get(key) is not None}
