"""Tiny random models and data, built without the network."""

import json
import random

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from shardtune.data.example import Example, TokenSequence
from shardtune.data.packs import Packing, build_pack

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Three ranks divide none of the rows evenly, and 64-weight blocks straddle the rows of `down_proj`.
TINY = {
    "vocab_size": 263,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def byte_tokenizer():
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=tokens[0], eos_token=tokens[2], chat_template=CHAT_TEMPLATE
    )


def randomize(model, seed=0):
    """Make every weight large enough for a wrong one to move the loss."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(0.12 * noise if parameter.ndim > 1 else parameter + 0.1 * noise)
    return model


def tiny_model(folder, model_type="llama", dtype=torch.float32, seed=0, **config):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | config))
    randomize(model, seed).to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def token_rows(count, seed=0, shortest=6, longest=40, prefix=0):
    """Pre-tokenized rows of varied length, each with an untrained start. All begin with the same `prefix` tokens."""
    generator = random.Random(seed)
    shared = [generator.randrange(3, 259) for _ in range(prefix)]
    rows = []
    for _ in range(count):
        ids = shared + [generator.randrange(3, 259) for _ in range(generator.randint(shortest, longest))]
        prompt = generator.randint(1, len(ids) - 2)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def branching_pack(seed, tails=(3, 7, 70, 140, 530), most=5):
    """Sequences that branch off one another at random places, some longer than a tile."""
    generator = random.Random(seed)
    sequences = [[]]
    for _ in range(generator.randint(1, most)):
        parent = generator.choice(sequences)
        tail = [generator.randrange(50) for _ in range(generator.choice(tails))]
        sequences.append(parent[: generator.randint(0, len(parent))] + tail)
    examples = [Example((TokenSequence(np.array(ids), np.array(ids)),)) for ids in sequences[1:]]
    return build_pack(examples, list(range(len(examples))), Packing())


def write_token_rows(path, count, **options):
    return write_rows(path, token_rows(count, **options))
