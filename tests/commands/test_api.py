import json
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel

import shardtune
from tests.support.commands import read_metrics, run_ranks
from tests.support.models import token_rows
from tests.support.reference import assert_same_adapter, load_base, load_peft, write_adapter


def padded_batch(rank):
    ids = torch.randint(3, 259, (2, 9), generator=torch.Generator().manual_seed(rank))
    mask = torch.ones_like(ids)
    mask[0, : 2 + rank] = mask[1, 6:] = 0
    # Nothing that padding predicts is defined.
    labels = ids.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def step(model, batches):
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.5)
    outputs = [model(**batch) for batch in batches]
    (sum(output.loss for output in outputs) / len(outputs)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return outputs, float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def generate(model, rank):
    batch = {name: padded_batch(rank)[name][:1] for name in ("input_ids", "attention_mask")}
    result = model.eval().generate(**batch, max_new_tokens=3 + rank, do_sample=False, return_dict_in_generate=True)
    assert result.past_key_values is not None
    return result.sequences.tolist()


def own_loop(llama, adapter, out, options):
    model = shardtune.load(llama, quantization="nf4", adapter=adapter, precision="fp32", **options)
    rank = dist.get_rank()
    # A forward pass without a backward pass must not disturb the training that follows.
    before = generate(model, rank)
    [output], norm = step(model.train(), [padded_batch(rank)])
    after = generate(model, rank)
    shardtune.save(model, out)
    return output.loss.item(), output.logits.tolist(), norm, before, after


@pytest.mark.parametrize(("ranks", "options"), [(1, {}), (2, {"offload": True, "recompute": True})])
def test_an_own_loop_matches_peft(llama, tmp_path, ranks, options):
    adapter = write_adapter(llama, tmp_path / "start")
    results = run_ranks(ranks, own_loop, llama, adapter, tmp_path / "ours", options)
    reference = load_peft(llama, adapter, nf4=True)
    before = [generate(reference, rank) for rank in range(ranks)]
    outputs, norm = step(reference, [padded_batch(rank) for rank in range(ranks)])
    for rank, (loss, logits, *rest) in enumerate(results):
        real = padded_batch(rank)["attention_mask"].bool()
        torch.testing.assert_close(torch.tensor(logits)[real], outputs[rank].logits[real], atol=1e-4, rtol=0)
        assert loss == pytest.approx(outputs[rank].loss.item(), abs=1e-4)
        assert rest == [pytest.approx(norm, rel=1e-4), before[rank], generate(reference, rank)]
    reference.save_pretrained(tmp_path / "peft")
    assert_same_adapter(tmp_path / "ours", tmp_path / "peft")


def load_on_first_rank(llama, has_group):
    if has_group:
        dist.init_process_group("gloo")
    message = None
    if os.environ["RANK"] == "0":
        with pytest.raises(shardtune.UserError) as error:
            shardtune.load(llama, wait_seconds=0.5)
        message = str(error.value)
    if has_group:
        dist.barrier()
    return message


@pytest.mark.parametrize("has_group", [False, True])
def test_load_on_one_rank_explains_itself(llama, has_group):
    assert "if rank == 0" in run_ranks(2, load_on_first_rank, llama, has_group)[0]


def test_load_refuses_options_of_a_loop(llama):
    with pytest.raises(shardtune.UserError, match="learning_rate has no effect"):
        shardtune.load(llama, learning_rate=1e-4)


def notebook(llama, folder):
    """Two runs in one process that has already computed something, with a callback that cannot be pickled."""
    for name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]
    seen = {1: [], 2: []}
    for nproc, records in seen.items():
        last = shardtune.train(
            model=llama,
            dataset=(row for row in token_rows(8)),
            eval_dataset=token_rows(2, seed=1),
            batch_size=4,
            num_train_epochs=1,
            precision="fp32",
            nproc=nproc,
            output_dir=folder / str(nproc),
            callback=lambda record, records=records: records.append(record),
        )
        assert records == read_metrics(folder / str(nproc)) and last == records[-1]
    return seen


def test_train_takes_rows_and_a_callback(llama, tmp_path):
    [seen] = run_ranks(1, notebook, llama, tmp_path)
    one, two = ([records[0]["loss"], records[1]["loss"], records[1]["eval_loss"]] for records in seen.values())
    assert two == pytest.approx(one, abs=1e-4)


def run_page(folder):
    os.chdir(folder)
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model"), {})


def test_the_page_runs(llama, tmp_path):
    (tmp_path / "model").symlink_to(llama)
    run_ranks(2, run_page, tmp_path)
    assert len(read_metrics(tmp_path / "out/python")) == 2
    assert json.loads((tmp_path / "out/own-loop/adapter_config.json").read_text())["r"] == 16
    PeftModel.from_pretrained(load_base(llama), tmp_path / "out/own-loop")
