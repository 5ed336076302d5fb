"""The rows of hosted services and other trainers give the tokens of the same conversation in OpenAI's form."""

import json

import pytest

from shardtune.errors import UserError
from tests.data.chat.test_labels import inference_prompt, with_template
from tests.support.chats import chat, prepare, replies, texts, trained

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
ABOUT = {"name": "tide", "description": "High water."}
TOOL = {"type": "function", "function": ABOUT | {"parameters": SCHEMA}}
PORTS, RESULTS = [{"port": "Oban"}, {"port": "Wick"}], [{"at": "06:10"}, {"at": "11:45"}]
CALLS = [{"name": "tide", "arguments": port} for port in PORTS]
SYSTEM, ASKED, ANSWER, END = "Be brief.", "High water?", "Both.", "<|im_end|>"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(role, *blocks):
    return {"role": role, "parts": list(blocks)}


AGENT = [
    turn("system", SYSTEM),
    turn("user", ASKED),
    turn("assistant", "Looking.", tool_calls=[{"type": "function", "function": call} for call in CALLS]),
    *(turn("tool", json.dumps(result)) for result in RESULTS),
    turn("assistant", ANSWER),
]
AGENT_ROWS = {
    "swift": {
        "tools": json.dumps([TOOL]),
        "messages": [
            *AGENT[:2],
            turn("assistant", "Looking."),
            *(turn("tool_call", json.dumps(call)) for call in CALLS),
            *(turn("tool_response", json.dumps(result)) for result in RESULTS),
            AGENT[-1],
        ],
    },
    "vertex": {
        "systemInstruction": parts("system", {"text": SYSTEM}),
        "tools": [{"functionDeclarations": [TOOL["function"]]}],
        "contents": [
            parts("user", {"text": ASKED}),
            parts("model", {"text": "Looking."}, *({"functionCall": {"name": "tide", "args": one}} for one in PORTS)),
            {"parts": [{"functionResponse": {"name": "tide", "response": result}} for result in RESULTS]},
            parts("model", {"text": ANSWER}),
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": SYSTEM}],
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            turn("user", [{"text": ASKED}]),
            turn("assistant", [{"text": "Looking."}, *({"toolUse": {"name": "tide", "input": one}} for one in PORTS)]),
            turn("user", [{"toolResult": {"toolUseId": "a", "content": [{"json": result}]}} for result in RESULTS]),
            turn("assistant", [{"text": ANSWER}]),
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": SYSTEM}],
        "tools": [ABOUT | {"input_schema": SCHEMA}],
        "messages": [
            turn("user", ASKED),
            turn(
                "assistant",
                [{"type": "text", "text": "Looking."}]
                + [{"type": "tool_use", "id": "a", "name": "tide", "input": port} for port in PORTS],
            ),
            turn("user", [{"type": "tool_result", "tool_use_id": "a", "content": json.dumps(one)} for one in RESULTS]),
            AGENT[-1],
        ],
    },
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, with_template(folder, "qwen2_5")


@pytest.mark.parametrize("name", AGENT_ROWS)
def test_agent_rows(qwen, tmp_path, capsys, name):
    folder, tokenizer = qwen
    (tmp_path / "rows.jsonl").write_text(json.dumps(AGENT_ROWS[name]))
    data = prepare(folder, dataset=tmp_path / "rows.jsonl")
    assert texts(data) == [tokenizer.apply_chat_template(AGENT, tools=[TOOL], tokenize=False)]
    assert [(text.count("<tool_call>"), text.count(END)) for text in trained(data)] == [(2, 1), (0, 1)]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "template", [None, "chatml", "{% for m in messages if m.role != 'tool' %}{{ m.content }}</s>{% endfor %}"]
)
def test_a_hermes_row_shows_its_tools_and_each_tag_once(qwen, template):
    calls = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in CALLS)
    results = "\n".join(f"<tool_response>\n{json.dumps(result)}\n</tool_response>" for result in RESULTS)
    said = [
        ("system", f"<tools>\n{[TOOL]}\n</tools>"),
        ("human", ASKED),
        ("gpt", calls),
        ("tool", results),
        ("gpt", ANSWER),
    ]
    row = {"tools": json.dumps([TOOL]), "conversations": [{"from": role, "value": text} for role, text in said]}
    (text,) = texts(prepare(qwen[0], [row], chat_template=template))
    assert [text.count(piece) for piece in ("High water.", "<tool_response>", results, calls)] == [1, 2, 1, 1]


@pytest.mark.parametrize(
    "reply",
    [
        turn("assistant", [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "text", "text": "So."}]),
        turn("assistant", [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "So."}]),
        parts("model", {"text": "Hm.", "thought": True}, {"text": "So."}),
    ],
)
def test_blocks_of_reasoning(llama, reply):
    assert trained(prepare(llama, [{"messages": [AGENT[1], reply]}])) == [f"<think>\nHm.\n</think>\n\nSo.{END}"]


@pytest.mark.parametrize(
    "asked",
    [
        parts("user", {"fileData": {"fileUri": "a.png"}}, {"text": ASKED}),
        turn("user", [{"image": {"format": "png"}}]),
        turn("user", [{"type": "tool_result", "content": [{"type": "image"}]}]),
    ],
)
def test_blocks_of_media_are_refused(llama, asked):
    with pytest.raises(UserError, match="Only text can be trained"):
        prepare(llama, [{"messages": [asked, AGENT[-1]]}])


EARLIER = chat("Rice?", "Rinse it.", "Then?")["messages"]
GOOD, POOR = "You simmer it.", "You sing to it."
HH = "\n\nHuman: Rice?\n\nAssistant: Rinse it.\n\nHuman: Then?\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": EARLIER, "tools": [], "parallel_tool_calls": True},
         "preferred_output": [turn("assistant", GOOD)], "non_preferred_output": [turn("assistant", POOR)]},
        {"contents": [parts(one["role"], {"text": one["content"]}) for one in EARLIER],
         "completions": [{"score": 0, "completion": parts("model", {"text": POOR})},
                         {"score": 1.0, "completion": parts("model", {"text": GOOD})}]},
        {"messages": [*EARLIER, {"role": "assistant", "candidates": [
            {"content": [{"text": POOR}], "preferenceLabel": "non-preferred"},
            {"content": [{"text": GOOD}], "preferenceLabel": "preferred"}]}]},
        {"messages": [*EARLIER, turn("assistant", GOOD)], "rejected_response": POOR},
        {"chosen": f"{HH} {GOOD}", "rejected": f"{HH} {POOR}"},
        {"prompt": HH, "chosen": f" {GOOD}", "rejected": f" {POOR}"},
    ],
    ids=["openai", "vertex", "bedrock", "swift", "hh", "hh with a prompt"],
)  # fmt: skip
def test_preference_rows(qwen, capsys, row):
    folder, tokenizer = qwen
    prompt = inference_prompt(tokenizer, EARLIER)
    assert replies(prepare(folder, [row], objective="dpo")) == [(prompt, GOOD + END), (prompt, POOR + END)]
    assert not capsys.readouterr().err
    assert trained(prepare(folder, [row]))[-1] == GOOD + END


def test_hh_pairs_take_the_template_that_is_given_unless_prompts_are_raw(qwen):
    rows = [{"chosen": f"{HH} {GOOD}", "rejected": f"{HH} {POOR}"}]
    assert texts(prepare(qwen[0], rows, objective="dpo", chat_template="chatml"))[0].startswith(
        "<|im_start|>user\nRice?"
    )
    for raw in ({"text_prompts": "raw"}, {"chat_template": "none"}):
        assert texts(prepare(qwen[0], rows, objective="dpo", **raw)) == [f"{text}</s>" for text in rows[0].values()]


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"loss": "false"}, {"masked": True}, {"loss_scale": 0}, {"step_loss_mask": 0}]
)
def test_a_masked_turn_is_shown_and_not_trained(qwen, mark):
    call = json.dumps(CALLS[0])
    for masked in (
        [turn("assistant", "Oban", **mark)],
        [turn("tool_call", call, **mark), turn("tool_call", call)],
        [turn("assistant", None, tool_calls=[{"function": CALLS[0]} | mark])],
    ):
        data = prepare(qwen[0], [{"messages": [AGENT[1], *masked, AGENT[1], AGENT[-1] | {"loss": True}]}])
        assert trained(data) == [ANSWER + END]
        assert "Oban" in texts(data)[0]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ([turn("assistant", "a", loss=False), turn("tool_call", json.dumps(CALLS[0]), loss=True)], "trained in part"),
        ([turn("assistant", "a", train_detail=[{"begin_offset": 0, "train": False}])], "Mark whole turns"),
    ],
)
def test_a_mask_on_part_of_a_reply_is_refused(llama, reply, message):
    with pytest.raises(UserError, match=message):
        prepare(llama, [{"messages": [AGENT[1], *reply]}])
