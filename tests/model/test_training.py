"""New tokens, LoRA+, checkpoints as adapters and fp16, through the command."""

import math

import pytest
import torch
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file, save_file

from shardtune.parallel.mesh import local
from tests.support.commands import flags, read_metrics, run_cli, run_ranks, train
from tests.support.first_step import ROWS, assert_same_step, build_trainer, first_steps, load_reference, reference_step
from tests.support.models import tiny_model, write_rows
from tests.support.reference import assert_same_adapter, load_peft, mean_loss, write_adapter

END_OF_TURN = 2
STEADY = {"batch_size": len(ROWS), "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_grad_norm": 0}


def ending_with(*tokens):
    return [{name: [*ids, *tokens] for name, ids in row.items()} for row in ROWS]


def change_weights(model, change):
    weights = load_file(model / "model.safetensors")
    change(weights)
    save_file(weights, model / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def snug(request, tmp_path_factory):
    """A model with no spare rows, whose end-of-turn token is blank."""
    model = tiny_model(tmp_path_factory.mktemp("snug"), vocab_size=259, tie_word_embeddings=request.param)
    change_weights(model, lambda weights: weights["model.embed_tokens.weight"][END_OF_TURN].fill_(1e-21))
    return model


def test_new_tokens_load_in_peft_and_transformers(snug, tmp_path):
    rows = ending_with(259, 260, END_OF_TURN, 7)
    common = {"model": snug, "rows": rows, "added_tokens": ["<a>", "<b>"]}
    cases = {
        "rows": {},
        "both whole": {"lora_modules_to_save": ["embed_tokens", "lm_head"]},
        "embedding whole": {"lora_modules_to_save": ["embed_tokens"], "placement": {"shard_adapters": True}},
        "one more": {
            "adapter": str(tmp_path / "rows"),
            "added_tokens": ["<a>", "<b>", "<c>"],
            "rows": ending_with(259, 261, 7),
        },
        "no more": {"adapter": str(tmp_path / "both whole"), "added_tokens": []},
        "full": {"tune": "full"},
    }
    cases = {name: common | case | {"output": tmp_path / name} for name, case in cases.items()}
    for (name, case), step in zip(cases.items(), run_ranks(2, first_steps, list(cases.values()))[0], strict=True):
        assert "error" not in step, (name, step)
        reference = load_reference(case["output"]) if name == "full" else load_reference(snug, case["output"])
        assert_same_step(step, reference_step(reference, case["rows"]))
    saved = load_file(tmp_path / "one more" / "adapter_model.safetensors")
    assert {len(rows) for key, rows in saved.items() if "tokens_delta" in key} == {4}


def test_a_blank_token_is_trained_and_named(snug, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ending_with(END_OF_TURN, 7))
    result = run_cli("train", *flags(model=snug, dataset=data, output_dir=tmp_path / "out", max_steps=1, **STEADY))
    assert "The base has never learned <|im_end|>" in result.stderr
    embedding = load_reference(snug, tmp_path / "out").get_input_embeddings()
    assert embedding(torch.tensor([END_OF_TURN])).abs().mean().item() == pytest.approx(1e-3, rel=0.05)


def test_loraplus_matches_pefts_optimizer_and_the_run_file_is_accepted_again(llama, tmp_path):
    adapter = write_adapter(llama, tmp_path / "adapter", use_dora=True, target_modules=["q_proj", "up_proj"])
    reference = load_peft(llama, adapter)
    optimizer = create_loraplus_optimizer(reference, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=8)
    for _ in range(2):
        optimizer.zero_grad()
        mean_loss(reference, ROWS).backward()
        optimizer.step()
    reference.save_pretrained(tmp_path / "expected")
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    train(tmp_path / "out", model=llama, dataset=data, adapter=adapter, loraplus_lr_ratio=8, max_steps=2, **STEADY)
    assert_same_adapter(tmp_path / "out", tmp_path / "expected")
    run_cli("train", tmp_path / "out" / "run.yaml", "--output_dir", tmp_path / "again")
    assert_same_adapter(tmp_path / "again", tmp_path / "expected")


def test_a_checkpoint_continues_with_the_embedding_that_its_adapter_brought(llama, tmp_path):
    adapter = write_adapter(llama, tmp_path / "adapter", target_modules=["q_proj", "embed_tokens"])
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors["base_model.model.model.embed_tokens.base_layer.weight"] *= 2
    save_file(tensors, adapter / "adapter_model.safetensors")
    options = {"model": llama, "dataset": write_rows(tmp_path / "rows.jsonl", ROWS), **STEADY}
    steps = train(tmp_path / "out", **options, adapter=adapter, max_steps=2, save_steps=1)
    assert_same_step(steps[0], reference_step(load_peft(llama, adapter)))
    continued = train(tmp_path / "next", **options, adapter=tmp_path / "out" / "checkpoint-1", max_steps=1)
    assert_same_step(continued[0], steps[1])


def steps_with_an_overflow_on_one_rank(model, shard_adapters):
    run, trainer = build_trainer(model, placement={"shard_adapters": shard_adapters}, precision="fp16", max_steps=2)
    history = []
    for step in range(2):
        norm = trainer.prepared.model.model.norm
        factor = math.inf if (step, trainer.ranks.rank) == (0, 1) else 1
        with norm.register_full_backward_hook(lambda _, grads, __, factor=factor: (grads[0] * factor,)):
            trainer.compute_gradients(step, list(run.data.train))
        trainer.apply_gradients(2e-4)
        moved = any(local(tensor).any() for name, tensor in trainer.trainable().items() if name.endswith("_B"))
        history.append((trainer.overflowed, trainer.optimizer.loss_scale, moved))
    return history


@pytest.mark.parametrize("shard_adapters", [False, True])
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(llama, shard_adapters):
    histories = run_ranks(2, steps_with_an_overflow_on_one_rank, llama, shard_adapters)
    assert histories == [[(True, 2048, False), (False, 2048, True)]] * 2


def test_a_run_that_keeps_producing_nan_reports_it_and_stops(tmp_path):
    model = tiny_model(tmp_path / "model")
    change_weights(model, lambda weights: weights["model.layers.0.mlp.down_proj.weight"].mul_(1e6))
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    options = flags(model=model, dataset=data, output_dir=tmp_path / "out", max_steps=100, precision="fp16", nproc=2)
    result = run_cli("train", *options, check=False)
    assert result.returncode and "Traceback" not in result.stderr
    losses = [step["loss"] for step in read_metrics(tmp_path / "out")]
    assert 0 < len(losses) < 100 and all(map(math.isnan, losses))
