"""Each server's prompt under published chat templates, against the text that training renders."""

import random

import pytest
from transformers import AutoTokenizer

from shardtune.config.options import Options
from shardtune.data.chat.prompts import Prompts
from shardtune.data.chat.tokenizer import load_tokenizer
from tests.support.runs import export, peft_run
from tests.support.servers import llama_server, needs_llama_cpp, needs_ollama

TEXTS = ["Hello", ' say "hi" <b> & {{ bye }}\n', "naïve\\ 世界", "one\n\ntwo "]
SYSTEM_PROMPTS = ["Be brief.", 'Quote as """\nthis""" {{ x }} \\n\u00a0{% raw %}\t"']
PROPERTIES = {
    "days": {"type": "array", "items": {"type": "integer"}, "description": 'Days <ahead> & "after".'},
    "port": {"type": "string", "enum": ["Oban", "Cádiz"]},
    "where": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "High water.", "parameters": parameters}}
    for name, parameters in (("tide", PARAMETERS), ("now", {"type": "object", "properties": {}}))
]
ARGUMENTS = [{"days": [1, 2], "port": "Cádiz <1>", "where": {"x": 0.5, "y": None, "z": False}}, {}, {"port": ""}]


def conversation(generator, with_tools, calls_at_once=2):
    """Random turns that end where the assistant is to speak."""

    def turn(role):
        # Mistral Nemo's template finds the last question by its text.
        return {"role": role, "content": generator.choice(TEXTS).replace("e", str(len(turns)) + "e", 1)}

    turns = []
    for role in ("system", "assistant"):
        turns += [turn(role)] * (generator.random() < 0.3)
    for _ in range(generator.randint(1, 3)):
        turns.append(turn("user"))
        for _ in range(generator.randint(0, 2) * with_tools):
            ids = [f"id{len(turns):04}{index:03}" for index in range(generator.randint(1, calls_at_once))]
            functions = [{"name": "tide", "arguments": generator.choice(ARGUMENTS)} for _ in ids]
            calls = [{"type": "function", "id": i, "function": f} for i, f in zip(ids, functions, strict=True)]
            turns.append({"role": "assistant", "content": "", "tool_calls": calls})
            turns += [turn("tool") | {"tool_call_id": identifier} for identifier in ids]
        turns.append(turn("assistant"))
    return {"messages": turns[:-1], **({"tools": TOOLS} if with_tools else {})}


def trained_prompts(prompts, tool_choices=(False, True), calls_at_once=2):
    generator = random.Random(0)
    requests = [conversation(generator, with_tools, calls_at_once) for with_tools in tool_choices * 20]
    pairs = [(request, text) for request in requests if (text := prompts.try_text(**request))]
    assert len(pairs) > len(requests) / 2
    return pairs


def run_with_template(llama, folder, template, system_prompt=None):
    tokenizer = load_tokenizer(Options(model=str(llama), chat_template=template and str(template)))
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.init_kwargs["trained_with_tools"] = True
    tokenizer.save_pretrained(peft_run(llama, folder, {"system_prompt": system_prompt}))
    return Prompts(tokenizer, system_prompt)


@needs_ollama
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "mistral_nemo", "llama3", "llama3_1", "phi3"])
def test_ollama_renders_the_trained_prompt(name, llama, ollama, shared_data, tmp_path):
    prompts = run_with_template(llama, tmp_path / "run", shared_data / f"templates/{name}.jinja")
    ollama.create(export(tmp_path / "run", tmp_path / "out", format="gguf") / "Modelfile")
    for request, text in trained_prompts(prompts, calls_at_once=1 if name == "llama3_1" else 2):
        assert ollama.prompt(**request) == text
    reasoned = [("user", "a"), ("assistant", "<think>\nb\n</think>\n\nc\nd"), ("user", "e")]
    messages = [{"role": role, "content": content} for role, content in reasoned]
    assert ollama.prompt(messages) == prompts.text(messages)


@needs_ollama
@pytest.mark.parametrize("system_prompt", SYSTEM_PROMPTS)
def test_ollama_has_the_runs_system_prompt(system_prompt, llama, ollama, tmp_path):
    prompts = run_with_template(llama, tmp_path / "run", None, system_prompt)
    ollama.create(export(tmp_path / "run", tmp_path / "out", format="gguf") / "Modelfile")
    for request, text in trained_prompts(prompts):
        assert ollama.prompt(**request) == text
    greeted = prompts.text([{"role": "system", "content": "Greet."}, {"role": "assistant", "content": "Hello"}])
    assert ollama.prompt([{"role": "system", "content": "Greet."}]) == greeted.partition("Hello")[0]


def test_the_export_says_what_a_modelfile_cannot_express(llama, shared_data, tmp_path, capsys):
    run_with_template(llama, tmp_path / "run", shared_data / "templates/gpt_oss.jinja")
    text = (export(tmp_path / "run", tmp_path / "out", format="gguf") / "Modelfile").read_text()
    said = capsys.readouterr().err.partition("cannot give Ollama the trained prompt for")[2]
    assert "tools" in said
    assert "prints the date" in said
    # Ollama then refuses tools, instead of prompting for them wrongly.
    assert ".Tools" not in text


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma2", "mistral_nemo"])
@pytest.mark.parametrize("system_prompt", [None, SYSTEM_PROMPTS[1]])
def test_the_merged_folders_template_gives_the_trained_prompt(name, system_prompt, llama, shared_data, tmp_path):
    prompts = run_with_template(llama, tmp_path / "run", shared_data / f"templates/{name}.jinja", system_prompt)
    tokenizer = AutoTokenizer.from_pretrained(export(tmp_path / "run", tmp_path / "merged"))
    for request, text in trained_prompts(prompts):
        messages, tools = request["messages"], request.get("tools")
        assert tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True) == text


@needs_llama_cpp
@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma2", "mistral_nemo"])
def test_llama_cpp_renders_the_trained_prompt(name, llama, shared_data, tmp_path):
    prompts = run_with_template(llama, tmp_path / "run", shared_data / f"templates/{name}.jinja", SYSTEM_PROMPTS[1])
    with llama_server(export(tmp_path / "run", tmp_path / "model.gguf", format="gguf")) as post:
        for request, text in trained_prompts(prompts):
            assert post("apply-template", **request)["prompt"] == text
        # The export sends to llama.cpp what Ollama cannot do.
        messages = [{"role": role, "content": role} for role in ("user", "assistant", "system", "user")]
        parameters = PARAMETERS | {"properties": {"z": {"description": "Last.", "default": 1}} | PROPERTIES}
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"parameters": parameters}}]
        assert post("apply-template", messages=messages, tools=tools)["prompt"] == prompts.text(messages, tools)
