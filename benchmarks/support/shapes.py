"""The sizes of public models, and rows of random tokens to train them on."""

import json
import random

_COMMON = {"hidden_size": 4096, "num_attention_heads": 32, "max_position_embeddings": 8192, "dtype": "bfloat16"}
LLAMA_2_7B = _COMMON | {"model_type": "llama", "intermediate_size": 11008, "vocab_size": 32000, "num_hidden_layers": 32}
LLAMA_3_8B = LLAMA_2_7B | {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
QWEN3_8B = LLAMA_3_8B | {
    "model_type": "qwen3",
    "intermediate_size": 12288,
    "head_dim": 128,
    "vocab_size": 151936,
    "num_hidden_layers": 36,
}


def write_random_rows(path, count, length, vocabulary):
    """Every token is trained, and no two rows start alike."""
    generator = random.Random(0)
    rows = [[3 + row, *(generator.randrange(3, vocabulary) for _ in range(length - 1))] for row in range(count)]
    path.write_text("".join(json.dumps({"input_ids": ids, "labels": ids}) + "\n" for ids in rows))
    return path
