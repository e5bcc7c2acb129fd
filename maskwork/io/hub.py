"""Finding a model's files: in a folder, or on the Hugging Face hub."""

import re
import sys
from pathlib import Path

from maskwork.errors import Unavailable, UserError
from maskwork.io.storage import is_outage, redact_url

LEGAL_FILES = ("LICENSE*", "LICENCE*", "COPYING*", "NOTICE*", "USE_POLICY*")
SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
"""Those of sentence-transformers. Its steps, such as pooling, have numbered folders."""
_DESCRIPTIONS = [
    *("config.json", "generation_config.json", "adapter_config.json", "options.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.*", "merges.txt", "*.model", "tekken.json", *LEGAL_FILES, *SENTENCE_FILES),
]
# In order of preference.
_WEIGHTS = (
    ["model*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
)


def _is_hub_name(name: str) -> bool:
    """Whether it has the form of a model's name on the hub, and is no path on this machine."""
    looks_local = Path(name).exists() or ("/" in name and Path(name).parent.is_dir())
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not looks_local


def came_from_hub(name: str) -> bool:
    """Whether a model of this name has been downloaded. The hub is not asked."""
    from huggingface_hub import try_to_load_from_cache

    return _is_hub_name(name) and isinstance(try_to_load_from_cache(name, "config.json"), str)


def locate(name: str, *, weights: bool) -> Path:
    """The local folder of a model, downloaded if need be."""
    if Path(name).is_dir():
        return Path(name)
    if not _is_hub_name(name):
        raise UserError(f"{name} is not a folder. Name a run, an exported folder or a Hugging Face model.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()

    alternatives = _WEIGHTS if weights else ([],)
    try:
        for patterns in alternatives:
            wanted = _DESCRIPTIONS + patterns + ["[0-9]_*/*"] * weights
            folder = Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["[!0-9]*/*"]))
            if patterns and any(folder.glob(patterns[0])):
                break
    except Exception as error:  # the hub's client and its HTTP library each have their own kinds
        reason = redact_url(str(error).strip().partition("\n")[0]) or type(error).__name__
        if is_outage(error):
            raise Unavailable(f"{name} is not a folder, and the Hugging Face hub does not answer: {reason}") from error
        raise UserError(f"{name} is not a folder, and the Hugging Face hub does not supply it: {reason}") from error
    return folder
