"""Random bf16 weights for any config.json: python benchmarks/support/random_checkpoint.py CONFIG FOLDER

Every matrix repeats one random block, so writing is as fast as the disk. The tokenizer knows single bytes.
"""

import argparse
import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.export.safetensors_stream import SafetensorsStream

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A prime, so that no two rows of a matrix are alike.
BLOCK_WEIGHTS = 4_000_037


def write_tokenizer(folder):
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    special = {"pad_token": tokens[0], "eos_token": tokens[2]}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special).save_pretrained(folder)


def write_random_checkpoint(config, folder):
    """`config` is the content of a config.json."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    config = ModelSource(Options(model=str(folder))).plain_config | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    skeleton = ModelSource(Options(model=str(folder))).skeleton()
    block = (0.02 * torch.randn(BLOCK_WEIGHTS, generator=torch.Generator().manual_seed(0))).bfloat16()
    stream, written = SafetensorsStream(folder), set()
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        if id(tensor) in written:
            continue
        written.add(id(tensor))
        if tensor.ndim < 2:
            stream.add(name, torch.full(tensor.shape, "bias" not in name, dtype=tensor.dtype))
        else:
            rolled = block.roll(len(written))
            pieces = (rolled[: tensor.numel() - start] for start in range(0, tensor.numel(), BLOCK_WEIGHTS))
            stream.add_pieces(name, tensor.shape, torch.bfloat16, pieces)
    stream.close()
    write_tokenizer(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json, or the folder that holds one")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="instead of the config's number")
    arguments = parser.parse_args()
    path = arguments.config / "config.json" if arguments.config.is_dir() else arguments.config
    layers = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    write_random_checkpoint(json.loads(path.read_bytes()) | layers, arguments.folder)


if __name__ == "__main__":
    main()
