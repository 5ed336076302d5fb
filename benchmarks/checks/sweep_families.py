"""Compare every causal family in Transformers, at tiny size, with Transformers and PEFT.

    python -m benchmarks.checks.sweep_families [FAMILY ...] [--multimodal]

Prints one JSON line a family. Exits with status 1 if one that Transformers runs neither matches nor is refused.
"""

import argparse
import gc
import json
import math
import os
import resource
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from shardtune.adapters.choice import choose_tuning
from shardtune.base.families import check_family, packing_for
from shardtune.base.families import family as family_record
from shardtune.base.skeleton import auto_class
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.example import Example, TokenSequence
from shardtune.data.packs import build_pack
from shardtune.errors import UserError
from shardtune.kernels.attention.segments import Segments
from shardtune.kernels.settings import EAGER
from shardtune.layers.attention import PackInputs, allow_packs, masks_for_a_pack
from shardtune.model.fusion import fuse_modules
from tests.support.families import tiny_config, tiny_family
from tests.support.first_step import ROWS, assert_same_step, first_step, load_reference, reference_step
from tests.support.models import randomize

MOST_BYTES = 8 * 2**30
# On one rank, offloading is what puts every layer under FSDP2.
PLACEMENT = {"offload_layers": 99, "offload_vocabulary": True, "recompute_layers": 99}
# Rounding can send a token to another expert.
BF16_LOSS_TOLERANCE = 0.1


def one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def refusal(family: str, folder: Path) -> str | None:
    """From config.json alone."""
    if refusal := family_record(family).refusal:
        return refusal
    tiny_config(family).save_pretrained(folder)
    options = Options(model=str(folder))
    try:
        choose_tuning(options, ModelSource(options))
    except UserError as error:
        if family not in str(error).replace(str(folder), ""):
            raise
        return str(error).rpartition(": ")[2].removesuffix(".")
    return None


@torch.no_grad()
def check_switch(family: str, change: dict[str, bool]) -> None:
    """With one switch of the config flipped, a model that is accepted is still causal, and still packs exactly."""
    ids = [torch.tensor([row["input_ids"]]) for row in ROWS[:2]]
    try:
        config = tiny_config(family, **change)
        check_family(config)
        model = randomize(auto_class(config).from_config(config, attn_implementation="eager")).eval()
        other_end = torch.cat([ids[0][:, :-3], ids[1][:, -3:]], dim=1)
        *alone, other = (model(input_ids=tokens, use_cache=False).logits[0] for tokens in (*ids, other_end))
    except Exception:  # Refused, or Transformers does not run it either.
        return
    assert (other - alone[0])[:-3].abs().max() < 1e-3, f"not causal with {change}"
    if (packing := packing_for(config, share_prefixes=True).for_length(1 + max(map(torch.numel, ids)))).padding_free:
        examples = [Example((TokenSequence(*[np.append(tokens, 0)] * 2),)) for tokens in ids]
        pack = build_pack(examples, [0, 1], packing)
        fuse_modules(model)
        allow_packs(model)
        inputs = {"input_ids": torch.tensor(pack.input_ids), "position_ids": torch.tensor(pack.position_ids)}
        segments = Segments(pack.paths, pack.own_counts, torch.device("cpu"))
        with masks_for_a_pack():
            logits = model(**inputs, pack=PackInputs(segments, EAGER), use_cache=False).logits[0]
        packed = logits[pack.prediction_rows[pack.token_predictions]]
        assert (packed - torch.cat(alone)).abs().max() < 1e-3, f"a pack differs with {change}"


def switches(family: str) -> list[dict[str, bool]]:
    settings = tiny_config(family).get_text_config().to_dict().items()
    skipped = ("use_cache", "tie_word_embeddings", "return_dict", "is_encoder_decoder")
    flipped = {name: not value for name, value in settings if isinstance(value, bool) and "output_" not in name}
    return [{name: value} for name, value in flipped.items() if name not in skipped]


def compare(family: str, folder: Path) -> dict[str, Any]:
    try:
        if reason := refusal(family, folder / "config"):
            return {"result": "refused", "reason": reason}
        model = tiny_family(folder / "model", family)
        load_reference(model)(input_ids=torch.tensor([ROWS[0]["input_ids"]]), use_cache=False)
    except Exception as error:  # Transformers itself cannot build or run the shrunken config.
        return {"result": "untried", "reason": one_line(error)}
    lora = first_step(model, folder / "lora", placement=PLACEMENT)
    assert_same_step(lora, reference_step(load_reference(model, folder / "lora")))
    full = first_step(model, folder / "full", tune="full", router_aux_loss_coef=0)
    assert_same_step(full, reference_step(load_reference(folder / "full")))
    # Dropout also puts the model in training mode.
    for settings, exact in (({"lora_dropout": 1e-6}, lora), ({"tune": "full", "router_aux_loss_coef": 0}, full)):
        rounded = first_step(model, precision="bf16", **settings)
        assert abs(rounded["loss"] - exact["loss"]) < BF16_LOSS_TOLERANCE, (rounded, exact)
        assert math.isfinite(rounded["grad_norm"]), rounded
    for change in switches(family):
        check_switch(family, change)
    return {"result": "packed" if lora["packed"] else "unpacked"}


def report(family: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHARDTUNE_CACHE"] = folder
        try:
            result = compare(family, Path(folder))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            places = [
                f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames if "/torch/" not in frame.filename
            ]
            result = {"result": "failed", "reason": one_line(error), "at": [places[1], *places[2:][-2:]]}
    print(json.dumps({"family": family} | result), flush=True)
    return result["result"] != "failed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--multimodal", action="store_true", help="the text models of image-text families instead")
    arguments = parser.parse_args()
    families = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if arguments.multimodal:
        families = [name for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name not in families]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    gc.freeze()
    return int(False in [report(family) for family in arguments.families or families])


if __name__ == "__main__":
    sys.exit(main())
