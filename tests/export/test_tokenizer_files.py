"""An export's tokenizer, in the programs that read the base's."""

import json
import os
import subprocess

import pytest
from transformers import AutoTokenizer

from tests.export.test_gguf import trained_tokenizer
from tests.support.models import byte_tokenizer, tiny_model
from tests.support.runs import export, peft_run
from tests.support.servers import needs_ollama

TEXT = "It's <|im_start|> 12 o'clock.\n<|GOOD|> naïve"
DESCRIBE = """
import json, sys
from transformers import AutoTokenizer
for folder in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": sys.argv[1]}], return_dict=True)
    print(json.dumps([dict(tokenizer(sys.argv[1])), dict(chat), tokenizer.eos_token_id]))
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The base's and the export's folder, for each kind of tokenizer."""
    pairs = []
    for kind in ("bytes", "sentencepiece", "qwen2", "llama3"):
        folder = tmp_path_factory.mktemp(kind)
        base = tiny_model(folder / "base", vocab_size=640)
        tokenizer = byte_tokenizer() if kind == "bytes" else trained_tokenizer(kind, [TEXT] * 5)
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
        tokenizer.add_tokens(["<|GOOD|>"])
        tokenizer.save_pretrained(base)
        if kind == "sentencepiece":
            (base / "tokenizer.model").write_bytes(b"only copied")
        pairs.append((base, export(peft_run(base, folder / "run"), folder / "merged")))
    return pairs


def described(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}])
    return [dict(tokenizer(TEXT)), dict(chat), tokenizer.eos_token_id]


def test_the_tokens_the_template_and_the_sentencepiece_file_are_the_bases(exports):
    for base, merged in exports:
        assert described(merged) == described(base)
        template = json.loads((merged / "tokenizer_config.json").read_text())["chat_template"]
        assert template == (base / "chat_template.jinja").read_text()
        assert [path.read_bytes() for path in merged.glob("*.model")] == [p.read_bytes() for p in base.glob("*.model")]


@needs_ollama
def test_ollama_imports_the_folder_with_its_template(exports, ollama):
    _, merged = exports[-1]
    messages = [{"role": "user", "content": TEXT}]
    text = AutoTokenizer.from_pretrained(merged).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    ollama.create(merged / "Modelfile")
    assert ollama.prompt(messages) == text
    merged.with_name("Modelfile").write_text("FROM ./merged\n")
    ollama.create(merged.with_name("Modelfile"))
    assert ollama.post("api/show", model="tuned")["template"] != "{{ .Prompt }}"


def test_transformers_4_gives_the_same_tokens(exports):
    if not (python := os.environ.get("SHARDTUNE_TEST_TRANSFORMERS4")):
        pytest.skip("SHARDTUNE_TEST_TRANSFORMERS4 does not name a Python with Transformers 4")
    command = [python, "-c", DESCRIBE, TEXT, *(merged for _, merged in exports)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert list(map(json.loads, result.stdout.splitlines())) == [described(base) for base, _ in exports]
