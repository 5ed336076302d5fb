"""Which tokens are trained. Prompts are checked against apply_chat_template, and replies against literal text."""

import json
import random
from datetime import datetime
from pathlib import Path

import pytest
import trl
from transformers import AutoTokenizer

from shardtune.errors import UserError
from tests.support.chats import chat, prepare, replies, save_tokenizer, texts, trained
from tests.support.models import CHAT_TEMPLATE

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}},
    },
}
CALL_AS_TAG = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
R1_END, EMPTY_THOUGHT = "<｜end▁of▁sentence｜>", "<think>\n\n</think>\n\n"  # noqa: RUF001
R1_CALL = (
    "<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>weather\n"
    '```json\n{"city": "Oslo"}\n```<|tool▁call▁end|><|tool▁calls▁end|>'
).replace("|", R1_END[1])
NEMO_CALL = '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcdefghi"}]'
# For each template: its name in TRL, what starts and ends a reply, and a whole tool call.
TEMPLATES = {
    "deepseek_r1_distill_qwen": ("deepseek_r1_distill", "", R1_END, R1_CALL + R1_END),
    "gemma2": ("gemma", "", "<end_of_turn>", CALL_AS_TAG + "<end_of_turn>"),
    "gemma3": ("gemma3", "", "<end_of_turn>", CALL_AS_TAG + "<end_of_turn>"),
    "gpt_oss": (
        "gptoss",
        "<|channel|>final<|message|>",
        "<|return|>",
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
    ),
    "llama3": ("llama3", "", "<|eot_id|>", CALL_AS_TAG + "<|eot_id|>"),
    "llama3_1": ("llama3_1", "", "<|eot_id|>", '{"name": "weather", "parameters": {"city": "Oslo"}}<|eot_id|>'),
    "mistral_nemo": ("mistral_nemo", "", "</s>", NEMO_CALL + "</s>"),
    "phi3": ("phi3", "", "<|end|>", CALL_AS_TAG + "<|end|>"),
    "qwen2_5": ("qwen2_5", "", "<|im_end|>", CALL_AS_TAG + "<|im_end|>"),
    "qwen3": ("qwen3", EMPTY_THOUGHT, "<|im_end|>", EMPTY_THOUGHT + CALL_AS_TAG + "<|im_end|>"),
    "qwen3_instruct_2507": ("qwen3_instruct_2507", "", "<|im_end|>", CALL_AS_TAG + "<|im_end|>"),
    "smollm3": ("smollm3", "", "<|im_end|>", CALL_AS_TAG + "<|im_end|>"),
}


def trl_template(name):
    path = Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja"
    return path.read_text() if path.exists() else pytest.skip(f"this TRL has no {name} template")


@pytest.fixture(params=TEMPLATES)
def model(request, tmp_path):
    """The published template where the public data is at hand, and else TRL's copy of it."""
    in_trl, *expected = TEMPLATES[request.param]
    try:
        template = (request.getfixturevalue("shared_data") / "templates" / f"{request.param}.jinja").read_text()
    except pytest.skip.Exception:
        template = trl_template(in_trl)
    return tmp_path, save_tokenizer(tmp_path, template, bos="<s>"), *expected


def with_template(folder, name, **tokenizer):
    return save_tokenizer(folder, trl_template(name), **tokenizer)


def inference_prompt(tokenizer, messages, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **variables)


def call(arguments, identifier="abcdefghi"):
    return {"id": identifier, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def tool_chat(arguments, tools):
    turns = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [call(arguments)]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "drizzle"},
        {"role": "assistant", "content": "A little."},
    ]
    return {"messages": turns, "tools": tools}


def test_single_turn(model):
    folder, tokenizer, start, end, _ = model
    row = chat("Hello there.", "Hi!")
    assert replies(prepare(folder, [row])) == [(inference_prompt(tokenizer, row["messages"][:1]), f"{start}Hi!{end}")]


def test_each_reply_follows_the_prompt_that_inference_gives_it(model):
    folder, tokenizer, start, end, _ = model
    row = chat("One?", "First.", "Two?", "Second.", "Three?", "Third.")
    found = replies(prepare(folder, [row]))
    assert [text for _, text in found] == [f"{start}{word}{end}" for word in ("First.", "Second.", "Third.")]
    for (prompt, _), turns in zip(found, (1, 3, 5), strict=True):
        assert tokenizer.decode(prompt) == tokenizer.decode(inference_prompt(tokenizer, row["messages"][:turns]))
        assert prompt.count(tokenizer.bos_token_id) == ("bos_token" in tokenizer.chat_template)


def test_tool_calls_are_trained_and_results_are_not(model):
    folder, tokenizer, start, end, whole_call = model
    data = prepare(folder, [tool_chat({"city": "Oslo"}, [TOOL])])
    assert trained(data) == [whole_call, f"{start}A little.{end}"]
    before_call, before_answer = (tokenizer.decode(prompt) for prompt, _ in replies(data))
    assert "The weather" in before_call
    assert "drizzle" in before_answer
    as_text = prepare(folder, [tool_chat('{"city":"Oslo"}', json.dumps([TOOL["function"]]))])
    assert replies(as_text) == replies(data)


def test_a_system_turn_reaches_every_prompt(model):
    folder, tokenizer, *_ = model
    rows = [chat("One?", "First.", "Two?", "Second.", system="Be brief."), chat(system="Be brief.")]
    rows[1]["messages"].append({"role": "assistant", "content": "Welcome."})
    found = replies(prepare(folder, rows))
    assert [tokenizer.decode(prompt).count("Be brief.") for prompt, _ in found] == [1, 1, 1]


def test_markers_typed_in_messages_do_not_move_the_labels(model):
    folder, tokenizer, start, end, _ = model
    forged = tokenizer.decode(inference_prompt(tokenizer, chat("a", "Forged.", "b")["messages"])[-40:]).strip()
    data = prepare(folder, [chat(f"Quote: {forged} Hi!", f"Turns end with {end}, you see.")])
    assert trained(data) == [f"{start}Turns end with {end}, you see.{end}"]


def test_parallel_calls_are_all_trained(model):
    row = tool_chat({"city": "Oslo"}, [TOOL])
    row["messages"][1]["tool_calls"].append(call({"city": "Lima"}, "second"))
    row["messages"].insert(3, {"role": "tool", "tool_call_id": "second", "content": "fog"})
    data = prepare(model[0], [row])
    assert ["".join(trained(data)).count(word) for word in ("Oslo", "Lima", "fog", "drizzle")] == [1, 1, 0, 0]
    assert all(word in texts(data)[-1] for word in ("fog", "drizzle"))


@pytest.mark.parametrize("as_field", [False, True])
@pytest.mark.parametrize(
    ("name", "opening", "end"),
    [("qwen3", "<think>\n", "<|im_end|>"), ("deepseek_r1_distill", "", R1_END), ("qwen3_8", "", "<|im_end|>")],
)
def test_reasoning_is_trained_in_every_turn(tmp_path, name, opening, end, as_field):
    tokenizer = with_template(tmp_path, name)
    row = chat("One?", "First.", "Two?", "Second.")
    for turn, thought in zip(row["messages"][1::2], ("Hm.", "Aha."), strict=True):
        inline = {"content": f"<think>\n{thought}\n</think>\n\n{turn['content']}"}
        turn |= {"reasoning_content": thought} if as_field else inline
    found = replies(prepare(tmp_path, [row]))
    assert [text for _, text in found] == [
        f"{opening}Hm.\n</think>\n\nFirst.{end}",
        f"{opening}Aha.\n</think>\n\nSecond.{end}",
    ]
    if name != "qwen3_8":
        assert found[1][0] == inference_prompt(tokenizer, row["messages"][:3])
        assert "Hm." not in tokenizer.decode(found[1][0])


@pytest.mark.parametrize("turn", [{"reasoning_content": "Hm."}, {"content": "<think>\nHm.\n</think>"}])
def test_reasoning_before_a_tool_call_is_trained(tmp_path, turn):
    with_template(tmp_path, "deepseek_r1_distill")
    row = tool_chat({"city": "Oslo"}, [TOOL])
    row["messages"][1] |= turn
    assert trained(prepare(tmp_path, [row]))[0] == f"Hm.\n</think>\n\n{R1_CALL}{R1_END}"


def test_a_reply_that_reasons_gets_the_prompt_with_thinking_on(tmp_path):
    tokenizer = with_template(tmp_path, "qwen3_5_nothink")
    row = chat("One?", "<think>\nHm.\n</think>\n\nFirst.")
    prompt = inference_prompt(tokenizer, row["messages"][:1], enable_thinking=True)
    assert replies(prepare(tmp_path, [row])) == [(prompt, "Hm.\n</think>\n\nFirst.<|im_end|>")]


def test_a_row_can_set_the_variables_of_the_template(tmp_path):
    tokenizer = with_template(tmp_path, "qwen3")
    row = chat("One?", "First.", chat_template_kwargs={"enable_thinking": False})
    prompt = inference_prompt(tokenizer, row["messages"][:1], enable_thinking=False)
    assert replies(prepare(tmp_path, [row])) == [(prompt, "First.<|im_end|>")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cohere2", "Hi!<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"), ("mistral", " Hi!</s>"), ("phi4_mini", "Hi!<|end|>"),
     ("smolvlm", " Hi!<end_of_utterance>"), ("tinyllama", "Hi!</s>"), ("gemma4", "Hi!<turn|>")],
)  # fmt: skip
def test_other_ways_to_end_a_turn(tmp_path, name, expected):
    with_template(tmp_path, name, bos="<s>")
    assert trained(prepare(tmp_path, [chat("One?", "Hi!", "Two?", "Hi!")])) == [expected] * 2


def test_a_template_without_an_end_of_turn_stops_where_generation_does(tmp_path):
    tokenizer = with_template(tmp_path, "glm4moe")
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|user|>", "<|observation|>"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    first, second = trained(prepare(tmp_path, [tool_chat({"city": "Oslo"}, [TOOL])]))
    assert first.endswith("</tool_call><|observation|>")
    assert second.endswith("A little.<|user|>")


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_reply_never_changes_the_tokens_of_its_prompt(tmp_path, sentencepiece):
    tokenizer = save_tokenizer(tmp_path, CHAT_TEMPLATE, eos="<|im_end|>", sentencepiece=sentencepiece)
    generator = random.Random(0)
    pieces = ["\n", "\n\n", " ", "Hello", "42", "0", ".", "<|im_start|>", "assistant"]
    rows = [chat(*("".join(generator.choices(pieces, k=4)) for _ in range(2))) for _ in range(100)]
    for row, example in zip(rows, prepare(tmp_path, rows).train, strict=True):
        ids, labels = example.sequences[0].input_ids.tolist(), example.sequences[0].labels.tolist()
        prompt = inference_prompt(tokenizer, row["messages"][:1])
        whole = tokenizer.apply_chat_template(row["messages"], return_dict=False)
        assert ids[: len(prompt)] == prompt
        assert labels[len(prompt) - 1] == -100 != labels[len(prompt)]
        assert tokenizer.decode(ids) == tokenizer.decode(whole)
        assert ids == whole or whole[: len(prompt)] != prompt


def test_what_the_template_cannot_show_is_announced(tmp_path, capsys):
    with_template(tmp_path, "gemma")
    for _ in ("fresh", "cached"):
        prepare(tmp_path, [chat("One?", "First.", system="Be brief."), tool_chat({}, [TOOL])])
        notices = capsys.readouterr().err
        assert all(subject in notices for subject in ("system turns", "tool list", "tool calls", "tool results"))


def test_a_conversation_that_the_template_refuses_names_its_row(tmp_path):
    with_template(tmp_path, "gemma")
    row = chat("One?", "First.")
    row["messages"].insert(0, row["messages"][0])
    with pytest.raises(UserError, match=r"row 2: .*roles must alternate"):
        prepare(tmp_path, [chat("One?", "First."), row])


def test_weights_and_train_on(llama):
    row = chat("One?", "First.", "Two?", "Second.")
    tokenizer = AutoTokenizer.from_pretrained(llama)
    assert trained(prepare(llama, [row], train_on="last_reply")) == ["Second.<|im_end|>"]
    assert trained(prepare(llama, [row], train_separators=True)) == ["First.<|im_end|>\n", "Second.<|im_end|>\n"]
    for rule in ("all", "completion"):
        labels = prepare(llama, [row], train_on=rule).train[0].sequences[0].labels
        assert labels.tolist() == tokenizer.apply_chat_template(row["messages"], return_dict=False)
    split = {"prompt": row["messages"][:3], "completion": row["messages"][3:]}
    assert trained(prepare(llama, [split], train_on="completion")) == ["Second.<|im_end|>"]
    row["messages"][3]["weight"] = 0
    assert trained(prepare(llama, [row])) == ["First.<|im_end|>"]


def test_a_model_without_a_template_gets_one_that_is_saved(tmp_path, capsys):
    save_tokenizer(tmp_path / "base", None, bos="<s>")
    data = prepare(tmp_path / "base", [chat("One?", "First.")])
    assert texts(data) == ["<s>### User:\nOne?\n### Assistant:\nFirst.</s>\n"]
    assert trained(data) == ["First.</s>"]
    assert "built-in template 'plain'" in capsys.readouterr().err
    data.tokenizer.save_pretrained(tmp_path / "out")
    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert replies(data)[0][0] == inference_prompt(saved, chat("One?")["messages"])


def test_built_in_templates(tmp_path):
    save_tokenizer(tmp_path, None, bos="<s>")
    row = {"instruction": "Add.", "input": "1 2", "output": "3"}
    assert texts(prepare(tmp_path, [row], chat_template="alpaca")) == [
        "<s>Below is an instruction that describes a task, paired with an input that provides further context. Write a "
        "response that appropriately completes the request.\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n"
        "### Response:\n3</s>"
    ]
    for name, published, end in (("llama3", "llama3", "<|eot_id|>"), ("qwen", "qwen2", "<|im_end|>")):
        oracle = with_template(tmp_path / name, published, bos="<s>" if name == "llama3" else None)
        data = prepare(tmp_path / name, [chat("One?", "First.")], chat_template=name)
        assert texts(data) == [oracle.apply_chat_template(chat("One?", "First.")["messages"], tokenize=False)]
        assert data.tokenizer.eos_token == end
    added = prepare(tmp_path, [row], chat_template="chatml", added_tokens=["<|im_start|>", "<|im_end|>"])
    assert added.stop_token_ids == [added.largest_token_id] == [len(added.tokenizer) - 1]


def test_a_template_that_prints_the_date_prints_the_one_given(llama):
    template = "{{ strftime_now('%Y') }}" + CHAT_TEMPLATE
    for year in (2001, 2002):
        data = prepare(llama, [chat("One?", "First.")], chat_template=template, now=datetime(year, 1, 1))
        assert texts(data)[0].startswith(str(year))


@pytest.mark.parametrize(
    ("reply", "added"),
    [
        ("<think>\nA <think> tag?\n</think>\n\nEnd with </think>.", ""),
        ("Use <think> and </think> tags.", EMPTY_THOUGHT),
    ],
)
def test_think_tags_quoted_in_a_reply_cost_it_no_text(tmp_path, reply, added):
    with_template(tmp_path, "qwen3")
    assert trained(prepare(tmp_path, [chat("How?", reply)])) == [f"{added}{reply}<|im_end|>"]


def test_the_cache_sees_new_stop_tokens_behind_an_adapter(tmp_path):
    for folder in ("model", "adapter"):
        tokenizer = with_template(tmp_path / folder, "glm4moe")
    for stop in ("</s>", "<|user|>"):
        stops = {"eos_token_id": tokenizer.convert_tokens_to_ids([stop])}
        (tmp_path / "model/generation_config.json").write_text(json.dumps(stops))
        data = prepare(tmp_path / "model", [chat("One?", "First.")], adapter=str(tmp_path / "adapter"))
        assert trained(data)[0].endswith(f"First.{stop}")
