"""Tokenizers for a folder that has a vocabulary file of its maker's own, and no tokenizer.json."""

import inspect
import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BESIDE_A_VOCABULARY = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_tekken(path: Path, settings: dict[str, Any]) -> "PreTrainedTokenizerBase":
    """Return Mistral's tokenizer with its special tokens, which `AutoTokenizer` leaves out for a lone tekken.json."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(os.fspath(path))
    tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
    # As Mistral's own library starts every text.
    tokenizer.add_bos_token = settings.get("add_bos_token", True)
    return tokenizer


def needs_sentencepiece(path: Path) -> bool:
    """Return whether `path` is a SentencePiece model, for which Transformers wants a library that is not installed."""
    if not path.is_file() or find_spec("sentencepiece"):
        return False
    with path.open("rb") as file:
        # The tag of its first piece. A tiktoken file under the same name begins with base64.
        return file.read(1) == b"\n"


def load_sentencepiece(path: Path, settings: dict[str, Any]) -> "PreTrainedTokenizerBase":
    """Return what `AutoTokenizer` would. The file is a protocol buffer, and converting it takes no other library."""
    from transformers import AutoTokenizer, TokenizersBackend
    from transformers.convert_slow_tokenizer import SentencePieceExtractor, SpmConverter, import_protobuf

    extractor = SentencePieceExtractor.__new__(SentencePieceExtractor)
    extractor.proto = proto = import_protobuf().ModelProto.FromString(path.read_bytes())
    pieces = extractor.extract(None)
    spec = proto.trainer_spec
    special = {
        f"{kind}_token": getattr(spec, f"{kind}_piece")
        for kind in ("bos", "eos", "unk")
        if getattr(spec, f"{kind}_id") >= 0 and f"{kind}_token" not in settings
    }
    build = SpmConverter.build_tokenizer_from_spm_proto
    # Early releases of Transformers 5 have no `legacy`, and cannot rank the merges themselves.
    ranks_merges = "legacy" in inspect.signature(build).parameters
    legacy = {"legacy": settings.get("legacy", True)} if ranks_merges else {}

    def load(merges: list[tuple[str, str]] | None) -> "PreTrainedTokenizerBase":
        backend = build(proto, pieces["vocab"], merges, **legacy)
        backend.add_tokens(pieces["additional_special_tokens"])
        with tempfile.TemporaryDirectory() as folder:
            for other in path.parent.iterdir():
                if other.name in _BESIDE_A_VOCABULARY:
                    shutil.copyfile(other, Path(folder, other.name))
            backend.save(os.fspath(Path(folder, "tokenizer.json")))
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **special)

    # Transformers ranks merges by the pieces' scores, but by their ids for a family's own tokenizer class.
    tokenizer = load(pieces.get("merges"))
    if ranks_merges and type(tokenizer) is TokenizersBackend:
        tokenizer = load(None)
    # Transformers takes these from tokenizer.json if there is one.
    for key in settings.keys() & {"add_bos_token", "add_eos_token"}:
        setattr(tokenizer, key, settings[key])
    tokenizer.name_or_path = os.fspath(path.parent)
    return tokenizer
