"""Real runs, from the data to each way of serving: the model is given the tokens that it was trained on."""

import contextlib
import io
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationMixin

from shardtune.commands.chat import chat_with_run
from shardtune.config.export_options import ChatOptions
from shardtune.config.run_file import FIRST_RELEASE_MEANINGS, read_run_file
from shardtune.data.example import IGNORED
from shardtune.data.prepare import prepare_data
from tests.support.commands import run_ranks, train
from tests.support.models import CHAT_TEMPLATE, write_rows
from tests.support.runs import export
from tests.support.servers import llama_cpp_prompt, llama_server, needs_llama_cpp, needs_ollama

QUESTION = [{"role": "user", "content": "High water at Oban?"}]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": PARAMETERS}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
CALLED = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "06:10"}]
# The request, the reply that is trained for it, and the run's options.
CASES = {
    "chat": ({"messages": QUESTION}, "At six.", {"system_prompt": 'Say """when""".'}),
    "raw": ({"messages": QUESTION}, " At six.", {"text_prompts": "raw"}),
    "tools": ({"messages": CALLED, "tools": TOOLS}, "At six.", {}),
    "added": (
        {"messages": [{"role": "user", "content": "<|BAD|> or?"}]},
        "<|GOOD|>",
        {"added_tokens": "<|GOOD|>,<|BAD|>"},
    ),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, llama, tmp_path_factory):
    folder, (asked, reply, options) = tmp_path_factory.mktemp(request.param), CASES[request.param]
    row = asked | {"messages": [*asked["messages"], {"role": "assistant", "content": reply}]}
    if request.param == "raw":
        row = {"prompt": QUESTION[0]["content"], "completion": reply}
    run, data = folder / "run", write_rows(folder / "rows.jsonl", [row])
    train(run, model=llama, dataset=data, max_steps=60, learning_rate=5e-3, batch_size=1, **options)
    [sequence] = prepare_data(read_run_file(run / "run.yaml"), None).train[0].sequences
    is_trained = sequence.labels != IGNORED
    starts = (is_trained[1:] & ~is_trained[:-1]).nonzero()[0] + 1
    prompt = sequence.input_ids[: starts[-1]].tolist()
    merged, file = export(run, folder / "merged"), export(run, folder / "model.gguf", format="gguf")
    return SimpleNamespace(
        name=request.param, asked=asked, reply=reply, prompt=prompt, run=run, merged=merged, gguf=file
    )


def chat(run, text):
    """The prompt's tokens, and what is printed."""
    with (
        patch.object(GenerationMixin, "generate", autospec=True, side_effect=GenerationMixin.generate) as generate,
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        chat_with_run(run, ChatOptions(prompt=text, max_new_tokens=12))
    return generate.call_args.args[1][0].tolist(), output.getvalue()


def as_first_release(run, folder):
    """0.1.0 saved the base's template whatever the prompts were, and its added tokens were special."""
    shutil.copytree(run, folder)
    options = yaml.safe_load((folder / "run.yaml").read_text())
    (folder / "run.yaml").write_text(
        yaml.safe_dump({k: v for k, v in options.items() if k not in FIRST_RELEASE_MEANINGS})
    )
    tokenizer = AutoTokenizer.from_pretrained(options["model"], chat_template=CHAT_TEMPLATE)
    tokenizer.add_tokens(options["added_tokens"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def test_chat_and_the_merged_folder(case, tmp_path):
    if case.name != "tools":
        assert run_ranks(1, chat, case.run, case.asked["messages"][0]["content"]) == [(case.prompt, case.reply + "\n")]
    for folder in (case.merged, export(as_first_release(case.run, tmp_path / "old"), tmp_path / "merged")):
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer.apply_chat_template(
            case.asked["messages"], case.asked.get("tools"), add_generation_prompt=True, return_tensors="pt"
        )
        assert inputs["input_ids"][0].tolist() == case.prompt
        output = model.generate(**inputs, max_new_tokens=12)[0, len(case.prompt) :]
        assert tokenizer.decode(output, skip_special_tokens=True) == case.reply


@needs_llama_cpp
def test_llama_cpp(case):
    with llama_server(case.gguf) as post:
        assert llama_cpp_prompt(post, **case.asked) == case.prompt
        reply = post("v1/chat/completions", **case.asked, temperature=0, max_tokens=12)
    assert reply["usage"]["prompt_tokens"] == len(case.prompt)
    assert reply["choices"][0]["message"]["content"].strip() == case.reply.strip()


@needs_ollama
def test_ollama(case, ollama):
    """Ollama shows its prompt's text and length, but not its tokens."""
    ollama.create(case.gguf.with_name("Modelfile"))
    assert ollama.prompt(**case.asked) == AutoTokenizer.from_pretrained(case.merged).decode(case.prompt)
    reply = ollama.chat(**case.asked, tokens=12)
    assert reply["prompt_eval_count"] == len(case.prompt)
    assert reply["message"]["content"] == case.reply
    if case.name == "tools":
        [call] = ollama.chat(QUESTION, tools=TOOLS, tokens=100)["message"]["tool_calls"]
        assert call["function"].items() >= CALL["function"].items()
