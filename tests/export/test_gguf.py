"""The GGUF export, as Transformers and a real llama.cpp read it."""

import json
from pathlib import Path

import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from shardtune.errors import UserError
from tests.support.commands import run_cli, train
from tests.support.models import CHAT_TEMPLATE, tiny_model, token_rows, write_rows
from tests.support.reference import load_peft, mean_loss
from tests.support.runs import IDS, export, logits, peft_run
from tests.support.servers import llama_cpp_prompt, llama_server, needs_llama_cpp

EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}
MODELS = {
    "llama": {
        "attention_bias": True,
        "rope_parameters": LLAMA3_ROPE | {"rope_theta": 1e4, "original_max_position_embeddings": 32},
    },
    "mistral": {"head_dim": 32},
    "qwen2": {"tie_word_embeddings": True, "vocab_size": 320},
    "qwen3": {"rope_parameters": YARN},
}


@needs_llama_cpp
@pytest.mark.parametrize("family", MODELS)
def test_llama_cpp_gives_pefts_probabilities(family, tmp_path):
    base = tiny_model(tmp_path / "base", family, **MODELS[family])
    run = peft_run(base, tmp_path / "run")
    expected = logits(load_peft(base, run))[0, -1].log_softmax(0)
    with llama_server(export(run, tmp_path / "model.gguf", format="gguf")) as post:
        reply = post("completion", prompt=IDS[0].tolist(), n_predict=1, n_probs=40, grammar='root ::= "a"')
    found = {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}
    assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=0.02)


def trained_tokenizer(kind, texts):
    """A small vocabulary under the rules of a family's real tokenizer."""
    backend = Tokenizer(models.BPE())
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        first = {"special_tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]}
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        first = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=600, show_progress=False, **first))
    model = json.loads(backend.to_str())["model"]
    learned = {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}
    if kind == "sentencepiece":
        template = "{{ bos_token }}{% for message in messages %}[INST] {{ message.content }} [/INST]{% endfor %}"
        return LlamaTokenizer(**learned, add_bos_token=True, chat_template=template)
    tokenizer = Qwen2Tokenizer(**learned)
    if kind == "llama3":
        backend = tokenizer.backend_tokenizer
        backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["sentencepiece", "qwen2", "llama3"])
def test_llama_cpp_gives_the_trained_prompt_tokens(kind, tmp_path):
    texts = [*(EXAMPLES / "demo.jsonl").read_text().splitlines()[:12], *["In 1234567, it's  naïve:\n\n 😀 世界!"] * 5]
    base = tiny_model(tmp_path / "base", vocab_size=640)
    trained_tokenizer(kind, texts).save_pretrained(base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    with llama_server(export(peft_run(base, tmp_path / "run"), tmp_path / "model.gguf", format="gguf")) as post:
        for text in [*texts, "Unseen: ¿qué?"]:
            messages = [{"role": "user", "content": text}]
            found = llama_cpp_prompt(post, messages=messages)
            assert found == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@needs_llama_cpp
@pytest.mark.hub
def test_llama_cpp_repeats_a_tuned_smollm2_on_the_demos_prompts(tmp_path):
    run = tmp_path / "run"
    options = {"quantization": "nf4", "max_steps": 6, "batch_size": 4, "learning_rate": 1e-3, "precision": "auto"}
    train(run, model="HuggingFaceTB/SmolLM2-135M-Instruct", dataset=EXAMPLES / "demo.jsonl", **options)
    merged = export(run, tmp_path / "merged", scheme="fp32")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(merged), AutoTokenizer.from_pretrained(merged)
    with llama_server(export(run, tmp_path / "model.gguf", format="gguf")) as post:
        for prompt in (EXAMPLES / "demo_prompts.txt").read_text().splitlines():
            messages = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            assert llama_cpp_prompt(post, messages=messages) == inputs["input_ids"][0].tolist()
            start = inputs["input_ids"][0].tolist()
            output = post("completion", prompt=start, temperature=0, n_predict=32, return_tokens=True)["tokens"]
            with torch.no_grad():
                scores = model(torch.tensor([start + output])).logits[0, len(start) - 1 : -1]
            # Each token is Transformers' first choice, or tied with it more closely than fp16 can tell.
            assert (scores.amax(1) - scores[range(len(output)), output]).max() < 0.01
            reply = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=32)
            assert reply["choices"][0]["message"]["content"] == tokenizer.decode(output, skip_special_tokens=True)


@pytest.mark.parametrize(("family", "scheme"), [("llama", "q8_0"), ("qwen2", "bf16")])
def test_transformers_reads_the_file_with_the_reported_loss(family, scheme, tmp_path):
    base, rows = tiny_model(tmp_path / "base", family), token_rows(4)
    run = peft_run(base, tmp_path / "run", {"dataset": [str(write_rows(tmp_path / "rows.jsonl", rows))]})
    output = run_cli("export", run, "--to", tmp_path / "out", "--format", "gguf", "--scheme", scheme, "--check").stdout
    trained, exported = (float(line.split()[2]) for line in output.splitlines())
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", gguf_file="model.gguf", dtype=torch.float32)
    assert mean_loss(model, rows).item() == pytest.approx(exported, abs=2e-4)
    assert exported == pytest.approx(trained, rel=2e-3)


def test_the_modelfile_replaces_no_other(llama, tmp_path):
    run = peft_run(llama, tmp_path / "run", {"system_prompt": "Be brief."})
    (tmp_path / "Modelfile").write_text("mine")
    export(run, tmp_path / "tuned.gguf", format="gguf")
    assert (tmp_path / "Modelfile").read_text() == "mine"
    text = (tmp_path / "tuned.Modelfile").read_text()
    assert "\nFROM ./tuned.gguf\n" in text
    assert text.endswith('"""\nSYSTEM """Be brief."""\nPARAMETER stop "<|im_end|>"\n')


def test_another_family_is_refused(tmp_path):
    run = peft_run(tiny_model(tmp_path / "base", "gemma2"), tmp_path / "run")
    with pytest.raises(UserError, match="gemma2"):
        export(run, tmp_path / "out", format="gguf")
