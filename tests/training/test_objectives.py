"""The preference objectives against TRL's trainers, step by step, on the same tokens."""

import random

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOTrainer

from tests.support.commands import train
from tests.support.models import write_rows
from tests.support.quantized import quantized_model
from tests.support.reference import assert_same_steps, load_peft, log_probability, reference_run, write_adapter

SCHEDULE = {"max_steps": 3, "learning_rate": 2e-3, "lr_scheduler_type": "constant"}
BATCH = 4
SIDES = ("chosen", "rejected")


def random_pairs(count):
    """From few tokens, so that learning one reply also favours the others, and KTO's KL term is not zero."""
    generator = random.Random(0)
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    return [
        {name: [generator.randrange(3, 9) for _ in range(generator.randint(3, 20))] for name in names}
        for _ in range(count)
    ]


def labelled(prompt, reply, prefix=""):
    return {f"{prefix}input_ids": prompt + reply, f"{prefix}labels": [-100] * len(prompt) + reply}


PAIRS = random_pairs(BATCH)
PAIR_ROWS = [
    labelled(pair["prompt_ids"], pair["chosen_ids"], "chosen_")
    | labelled(pair["prompt_ids"], pair["rejected_ids"], "rejected_")
    for pair in PAIRS
]
KTO_ROWS = [labelled(pair["prompt_ids"], pair["chosen_ids"]) | {"label": k != 1} for k, pair in enumerate(PAIRS)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A GPTQ checkpoint, a dense one with the same values, and an adapter that is part of the reference."""
    folder = tmp_path_factory.mktemp("base")
    gptq, dense = quantized_model(folder, "gptq")
    return gptq, dense, write_adapter(dense, folder / "adapter")


def run_trl(trainer_class, config_class, base, rows, folder, batch=BATCH, **settings):
    class Tokenized(trainer_class):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            return dataset

        def tokenize_row(self, row, model=None):
            return row

    _, dense, adapter = base
    fixed = {"use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": [], "save_strategy": "no"}
    batches = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": BATCH // batch}
    config = config_class(folder, train_sampling_strategy="sequential", **SCHEDULE, **fixed, **batches, **settings)
    reference = {} if trainer_class is CPOTrainer else {"ref_model": load_peft(dense, adapter).merge_and_unload()}
    trainer = Tokenized(
        load_peft(dense, adapter),
        **reference,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(dense),
    )
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def check_on_one_and_three_ranks(base, rows, expected, folder, rewards=(), **options):
    gptq, _, adapter = base
    options |= {"model": gptq, "adapter": adapter, "dataset": write_rows(folder / "rows.jsonl", rows)}
    for ranks, hardware in ((1, {}), (3, {"layout": "shard", "pack_tokens": 30})):
        steps = train(folder / f"on-{ranks}", **options, **SCHEDULE, batch_size=BATCH, nproc=ranks, **hardware)
        assert_same_steps(steps, expected)
        for name in rewards:
            assert [step[name] for step in steps] == pytest.approx([step[name] for step in expected], abs=1e-4), name


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_type": "ipo"}, {"loss_type": ["ipo"]}),
        # With one pair at a time, TRL's `aot` is the sigmoid loss with label smoothing.
        ({"label_smoothing": 0.2}, {"loss_type": ["aot"], "label_smoothing": 0.2, "batch": 1}),
        ({"rpo_alpha": 0.7}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.7]}),
    ],
    ids=["sigmoid", "ipo", "smoothed", "with sft"],
)
def test_dpo(base, ours, theirs, tmp_path):
    expected = run_trl(DPOTrainer, DPOConfig, base, PAIRS, tmp_path / "trl", beta=0.3, **theirs)
    rewards = ("rewards/chosen", "rewards/rejected", "rewards/margins")
    check_on_one_and_three_ranks(base, PAIR_ROWS, expected, tmp_path, rewards, objective="dpo", beta=0.3, **ours)


def test_simpo(base, tmp_path):
    masks = [{f"{side}_attention_mask": [1] * len(row[f"{side}_input_ids"]) for side in SIDES} for row in PAIR_ROWS]
    texts = dict.fromkeys(("prompt", *SIDES), "unread")
    rows = [row | mask | texts for row, mask in zip(PAIR_ROWS, masks, strict=True)]
    settings = {"beta": 2.0, "simpo_gamma": 0.8, "label_smoothing": 0.1}
    trl = {"loss_type": "simpo", "cpo_alpha": 0.0, "remove_unused_columns": False}
    expected = run_trl(CPOTrainer, CPOConfig, base, rows, tmp_path / "trl", **settings, **trl)
    rewards = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
    check_on_one_and_three_ranks(base, PAIR_ROWS, expected, tmp_path, rewards, objective="simpo", **settings)


def test_kto_scores_its_crossed_rows_with_the_same_reference(base, tmp_path):
    """The base as the reference, once as the run's own model with its adapter off, and once loaded by itself."""
    _, dense, adapter = base
    options = {"model": dense, "adapter": adapter, "dataset": write_rows(tmp_path / "rows.jsonl", KTO_ROWS)}
    options |= SCHEDULE | {"objective": "kto", "batch_size": 2, "learning_rate": 2e-2}
    switched_off = train(tmp_path / "off", **options, reference="base")
    assert any(step["kl"] > 0 for step in switched_off)
    assert_same_steps(train(tmp_path / "loaded", **options, reference=dense), switched_off)


def test_kto(base, tmp_path):
    rows = [
        {
            "prompt_ids": pair["prompt_ids"],
            "completion_ids": pair["chosen_ids"],
            "KL_completion_ids": PAIRS[k - 1]["chosen_ids"],
            "label": k != 1,
        }
        for k, pair in enumerate(PAIRS)
    ]
    settings = {"beta": 0.3, "undesirable_weight": 2.0}
    expected = run_trl(KTOTrainer, KTOConfig, base, rows, tmp_path / "trl", **settings)
    assert expected[-1]["kl"] > 0
    check_on_one_and_three_ranks(
        base, KTO_ROWS, expected, tmp_path, ("rewards/chosen", "kl"), objective="kto", **settings
    )


def test_orpo(base, tmp_path):
    """TRL's odds ratio, and its likelihood term over our labels: TRL's own trainer also trains on the prompt."""
    trl = ORPOTrainer.__new__(ORPOTrainer)
    trl.beta, trl.accelerator = 0.3, type("Accelerator", (), {"device": "cpu"})

    def loss(model, pairs):
        sums, counts = {}, {}
        for side in ("chosen_ids", "rejected_ids"):
            sums[side] = torch.stack(
                [log_probability(model, labelled(pair["prompt_ids"], pair[side])) for pair in pairs]
            )
            counts[side] = torch.tensor([len(pair[side]) for pair in pairs])
        ratios = trl.odds_ratio_loss(*(sums[side] / counts[side] for side in sums))[0]
        return -sums["chosen_ids"].sum() / counts["chosen_ids"].sum() - ratios.mean()

    expected = reference_run(load_peft(*base[1:]), PAIRS, BATCH, **SCHEDULE, loss=loss)
    check_on_one_and_three_ranks(base, PAIR_ROWS, expected, tmp_path, objective="orpo", beta=0.3)
