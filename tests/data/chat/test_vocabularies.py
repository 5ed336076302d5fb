"""Folders whose only vocabulary is tekken.json or tokenizer.model."""

import json
from base64 import b64encode

import pytest
import tiktoken
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import import_protobuf

from shardtune.config.options import Options
from shardtune.data.chat.tokenizer import load_tokenizer


def loaded_and_saved(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = load_tokenizer(Options(model=str(folder)))
    tokenizer.save_pretrained(folder / "saved")
    return tokenizer, AutoTokenizer.from_pretrained(folder / "saved")


def test_a_lone_tekken_file_encodes_as_tiktoken_does_after_its_special_tokens(tmp_path):
    tokens, pattern = [*(bytes([byte]) for byte in range(256)), b"he", b"ll", b"hell", b" w"], r" ?\p{L}+|\s+|."
    special = ["<unk>", "<s>", "</s>", "<pad>", "[INST]"]
    tekken = {
        "config": {"pattern": pattern, "default_vocab_size": len(tokens) + 8, "default_num_special_tokens": 8},
        "vocab": [{"rank": rank, "token_bytes": b64encode(token).decode()} for rank, token in enumerate(tokens)],
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(special)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    ranks = {token: rank for rank, token in enumerate(tokens)}
    oracle = tiktoken.Encoding("tekken", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    for tokenizer in loaded_and_saved(tmp_path, "mistral"):
        assert tokenizer.encode("[INST]hello wörld") == [1, 4, *(8 + rank for rank in oracle.encode("hello wörld"))]
        assert tokenizer.eos_token_id == 2


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_lone_sentencepiece_model_needs_no_other_library(model_type, tmp_path):
    unknown, control, byte, normal = 2, 3, 6, 1
    pieces = [("<unk>", unknown), ("<s>", control), ("</s>", control), *((f"<0x{n:02X}>", byte) for n in range(256))]
    pieces += [(piece, normal) for piece in ("▁h", "▁hi", "▁", "h", "i")]
    proto = import_protobuf().ModelProto()
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    for index, (piece, kind) in enumerate(pieces):
        proto.pieces.add(piece=piece, type=kind, score=-index)
    (tmp_path / "tokenizer.model").write_bytes(proto.SerializeToString())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": "{{ messages }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    for tokenizer in loaded_and_saved(tmp_path, model_type):
        assert tokenizer.tokenize("hi ih!</s>") == ["▁hi", "▁", "i", "h", "<0x21>", "</s>"]
        assert tokenizer.encode("hi") == [1, 260]
        assert (tokenizer.eos_token_id, tokenizer.chat_template) == (2, "{{ messages }}")
