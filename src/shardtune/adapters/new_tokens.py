"""Training the rows of tokens that the base has never learned: added ones, and special ones that it left unused."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from shardtune.adapters.tuning import Tuning, module_path
from shardtune.base.pretrained import Checkpoint
from shardtune.console import notice
from shardtune.errors import UserError

# Llama 3's untrained rows are about 1e-21; a trained row is above 1e-3.
_BLANK = 1e-7
# Rows of the head that were never a label all get the same gradient, and end up together. As a share of the distance
# between ordinary rows, SmolLM2's `<|im_end|>` is 0.014 from such rows in the base, and 0.13 once it has been tuned.
_TWIN_DISTANCE = 0.05
# One twin may be a copy that was made on purpose.
_LEAST_TWINS = 2
_ORDINARY_ROWS, _MOST_SPECIAL_ROWS, _SPARE_ROWS = 64, 1024, 16


def unlearned_tokens(
    checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase, trained_ids: Iterable[int]
) -> list[int]:
    """Return the special tokens among `trained_ids` that the base has never learned.

    Their embedding is blank, or the head cannot tell them from unused ones.
    """
    skeleton = checkpoint.skeleton
    embedding, head = (
        f"{module_path(skeleton, module)}.weight"
        for module in (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    )
    size = min(checkpoint.shape(embedding)[0], checkpoint.shape(head)[0])
    special = sorted(token for token in tokenizer.added_tokens_decoder if token < size)
    candidates = sorted(set(special) & set(map(int, trained_ids)))
    if not candidates:
        return []

    def rows(name: str, tokens: Iterable[int]) -> Tensor:
        return torch.cat([checkpoint.tensor_rows(name, token, token + 1) for token in tokens]).float()

    spare = range(max(len(tokenizer), size - _SPARE_ROWS), size)
    others = list(dict.fromkeys([*candidates, *special[-_MOST_SPECIAL_ROWS:], *spare]))
    usual_distance = torch.pdist(rows(head, range(0, size, max(1, size // _ORDINARY_ROWS)))).median()
    distances = torch.cdist(rows(head, candidates), rows(head, others), compute_mode="donot_use_mm_for_euclid_dist")
    twins = (distances < _TWIN_DISTANCE * usual_distance).sum(dim=1) - 1
    is_unlearned = (twins >= _LEAST_TWINS) | (rows(embedding, candidates).abs().amax(dim=1) < _BLANK)
    return list(compress(candidates, is_unlearned.tolist()))


def with_new_tokens(
    tuning: Tuning,
    skeleton: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    added: list[int],
    unlearned: list[int],
) -> Tuning:
    embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    paths = [module_path(skeleton, module) for module in (embedding, head)]
    trained = dict(tuning.trainable_token_indices)
    needed = 1 + max([*added, *(token for ids in trained.values() for token in ids), 0])
    if needed > (tuning.vocab_size or len(embedding.weight)):
        if adapted := [path for path in paths if path in tuning.target_modules]:
            raise UserError(
                f"added_tokens makes the vocabulary grow, and {adapted[0]} has an adapter, which PEFT cannot combine "
                "with new rows. Name it in lora_modules_to_save instead of lora_target_modules."
            )
        tuning = replace(tuning, vocab_size=needed)
    frozen = [path for path in paths if not tuning.trains_whole(path)]
    if head.weight is embedding.weight and (len(frozen) == 2 or tuning.ensure_weight_tying):
        frozen = [path for path in frozen if path == paths[0] or path in trained]
    # An adapter on the embedding or head reaches every row, and a saved embedding is the user's own.
    frozen = [path for path in frozen if path not in tuning.target_modules]
    unlearned = [] if tuning.vocabulary_from else unlearned
    if not frozen or not (added or unlearned):
        return tuning
    if head.weight is embedding.weight and tuning.trains_whole(paths[1]):
        raise UserError(
            f"lora_modules_to_save unties {paths[1]} from {paths[0]}, and PEFT then cannot load the embedding's rows "
            f"for {', '.join(tokenizer.convert_ids_to_tokens([*added, *unlearned]))}. Name both there, or neither."
        )
    if news := [token for token in unlearned if token not in (*added, *trained.get(frozen[0], ()))]:
        names = ", ".join(tokenizer.convert_ids_to_tokens(news))
        notice(f"The base has never learned {names}, which the data trains. Their rows are trained too.")
    for path in frozen:
        trained[path] = list(dict.fromkeys([*trained.get(path, ()), *sorted({*added, *unlearned})]))
    return replace(tuning, trainable_token_indices=trained)
