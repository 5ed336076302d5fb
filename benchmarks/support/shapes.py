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
# Eight of its layers, without a vocabulary. Every fourth is attention, and the others are Gated DeltaNet.
QWEN3_5_08B_LAYERS = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


def write_random_rows(path, count, length, vocabulary):
    """Every token is trained, and no two rows start alike."""
    generator = random.Random(0)
    rows = [[3 + row, *(generator.randrange(3, vocabulary) for _ in range(length - 1))] for row in range(count)]
    path.write_text("".join(json.dumps({"input_ids": ids, "labels": ids}) + "\n" for ids in rows))
    return path
