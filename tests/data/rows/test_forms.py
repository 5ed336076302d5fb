import json

import numpy as np
import pytest
from transformers import AutoTokenizer
from trl import extract_prompt

from shardtune.errors import UserError
from tests.support.chats import chat, prepare, replies, save_tokenizer, texts, trained

TURNS = chat("One?", "First.", "Two?", "Second.", system="Be brief.")["messages"]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(turn["role"], "system"), "value": turn["content"]}
    for turn in TURNS
]
PARTS = [turn | {"content": [{"type": "text", "text": letter} for letter in turn["content"]]} for turn in TURNS]
EARLIER = {"system": "Be brief.", "history": [["One?", "First."]]}
WORSE = {"role": "assistant", "content": "Worse."}


@pytest.fixture(scope="module")
def tokenizer(llama):
    return AutoTokenizer.from_pretrained(llama)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": TURNS}, {}),
        ({"messages": PARTS, "tools": None}, {}),
        ({"messages": json.dumps(TURNS)}, {}),
        ({"messages": TURNS[1:]}, {"system_prompt": "Be brief."}),
        ({"conversations": SHAREGPT}, {"system_prompt": "Unused."}),
        ({"conversations": SHAREGPT[1:], "system": "Be brief.", "tools": "[]"}, {}),
        ({"instruction": "Two?", "input": "", "output": "Second.", **EARLIER}, {}),
        ({"dialog": TURNS, "text": "Unused."}, {"columns": {"messages": "dialog"}}),
    ],
)  # fmt: skip
def test_forms_of_one_conversation(llama, tokenizer, row, options):
    data = prepare(llama, [row], **options)
    assert texts(data) == [tokenizer.apply_chat_template(TURNS, tokenize=False)]
    assert trained(data) == ["First.<|im_end|>", "Second.<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"instruction": "Two?", "input": None, "response": 7, "text": "Q: Two? A: 7"}, {}),
        ({"Question": "Two?", "Answer": "7"}, {}),
        ({"input": "Two?", "output": "7"}, {}),
        ({"prompt": TURNS[3:4], "completion": [{"role": "assistant", "content": "7"}]}, {}),
        ({"prompt": "Two?", "completion": "7"}, {"prompt": "prompt"}),
        ({"Q": "Two?", "Best Answer": "7", "answer": "Unused."}, {"prompt": "q", "response": "Best Answer"}),
    ],
)
def test_forms_of_one_exchange(llama, row, columns):
    assert texts(prepare(llama, [row], columns=columns)) == [
        "<|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n7<|im_end|>\n"
    ]


def test_a_reply_written_in_json_stays_text(llama):
    assert trained(prepare(llama, [{"question": "A dialogue?", "answer": json.dumps(TURNS)}])) == [
        json.dumps(TURNS) + "<|im_end|>"
    ]
    in_a_table = {"prompt": json.dumps(TURNS[:4]), "completion": json.dumps(TURNS[4:])}
    assert trained(prepare(llama, [in_a_table])) == ["Second.<|im_end|>"]


def test_plain_rows_get_one_bos_and_one_eos(tmp_path):
    tokenizer = save_tokenizer(tmp_path, None, bos="<s>")
    rows = [{"text": "Hello there."}, {"text": "<s>Hello there.</s>"}, {"prompt": "Hello ", "completion": "there."}]
    data = prepare(tmp_path, rows)
    assert [one.sequences[0].input_ids.tolist() for one in data.train] == [tokenizer.encode("Hello there.</s>")] * 3
    assert trained(data) == ["<s>Hello there.</s>", "<s>Hello there.</s>", " there.</s>"]


def test_token_rows_need_no_tokenizer(tmp_path):
    rows = [
        {"input_ids": np.array([5, 6, 7]), "labels": [-100, 6, -100]},
        {"input_ids": [0, 5, 9], "attention_mask": [0, 1, 1]},
        {"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]},
    ]
    data = prepare(tmp_path, rows)
    assert [one.sequences[0].labels.tolist() for one in data.train] == [[-100, 6, -100], [5, 9], [-100, -100, 3]]
    assert (data.trained_token_ids.tolist(), data.largest_token_id) == ([3, 6, 9], 9)
    with pytest.raises(UserError, match="no tokenizer"):
        prepare(tmp_path, [{"text": "a"}])


@pytest.mark.parametrize("objective", ["dpo", "orpo", "kto"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TURNS[:4], "chosen": TURNS[4:], "rejected": [WORSE]},
        {"chosen": TURNS, "rejected": [*TURNS[:4], WORSE]},
        {"prompt": "Two?", "chosen": TURNS, "rejected": [*TURNS[:4], WORSE], "messages": TURNS},
        {"conversations": SHAREGPT[:4], "chosen": SHAREGPT[4], "rejected": {"from": "gpt", "value": "Worse."}},
        {"instruction": "Two?", "output": "Unused.", "chosen": "Second.", "rejected": "Worse.", **EARLIER},
    ],
)  # fmt: skip
def test_preference_rows_score_only_the_last_reply(llama, tokenizer, row, objective):
    data = prepare(llama, [row], objective=objective)
    prompt = tokenizer.apply_chat_template(TURNS[:4], add_generation_prompt=True, return_dict=False)
    assert replies(data) == [(prompt, "Second.<|im_end|>"), (prompt, "Worse.<|im_end|>")]
    assert [example.desirable for example in data.train] == ([True, False] if objective == "kto" else [None])
    assert data.train.count_trained_tokens() == len("Second.Worse.") + 2


def test_an_implicit_text_prompt_is_the_one_that_trl_finds(llama):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    explicit = extract_prompt(row)
    expected = [f"{explicit[side]}<|im_end|>" for side in ("chosen", "rejected")]
    assert trained(prepare(llama, [row], objective="dpo")) == expected
    assert trained(prepare(llama, [explicit], objective="dpo", text_prompts="raw")) == expected


def test_kto_labels(llama):
    rows = [{"messages": TURNS, "label": label} for label in (True, "False", 1, "0")]
    data = prepare(llama, rows, objective="kto")
    assert [example.desirable for example in data.train] == [True, False, True, False]
    assert trained(data) == ["Second.<|im_end|>"] * 4


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"Q": "a", "A": "b"}, {}, r"'messages' is missing"),
        (chat("One?"), {}, "'messages' has no assistant turn"),
        ({"messages": [{"role": "robot", "content": "a"}]}, {}, r"'messages\[0\].role' is 'robot'"),
        (chat("One?", None), {}, r"'messages\[1\].content' is missing"),
        (chat([{"type": "image_url"}], "a"), {}, "Only text can be trained"),
        (chat("a", "b", images=["cat.png"]), {}, "'images' holds media"),
        (chat("a", "b", tools="[{"), {}, "'tools' is not valid JSON"),
        (chat("a", "b", tools="[" * 500 + "]" * 500), {}, "'tools' is nested deeper"),
        (chat("a", "\ud83d"), {}, "not valid Unicode"),
        (chat(*"ab" * 1001), {}, "over the limit of 2,000"),
        ({"instruction": "a", "output": {"b": 1}}, {}, "'output' is {'b': 1}, but must be text"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, {}, "do not shift"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, "'labels' has 1 values for 2 tokens"),
        ({"input_ids": [1, "2"]}, {}, "whole numbers"),
        (chat("a", "b"), {"objective": "dpo"}, "needs the fields 'chosen' and 'rejected'"),
        (chat("a", "b", label="maybe"), {"objective": "kto"}, "'label' is 'maybe'"),
        ("text", {}, "must be an object"),
    ],
)
def test_a_bad_row_is_named(llama, row, options, message):
    good = chat("a", chosen="b", rejected="c") if options else chat("a", "b")
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        prepare(llama, [good, row], **options)


def test_unclear_columns_show_the_keys_and_the_option(llama):
    with pytest.raises(UserError, match=r"keys are 'Q', 'A'.*--columns"):
        prepare(llama, [{"Q": "a", "A": "b"}])
    with pytest.raises(UserError, match="row 2: field 'output' is missing"):
        prepare(llama, [{"instruction": "a", "output": "b"}, {"instruction": "a"}])
    with pytest.raises(UserError, match="no row has a column 'Sys'"):
        prepare(llama, [chat("a", "b")], columns={"system": "Sys"})
    with pytest.raises(UserError, match="'reply' is not a field"):
        prepare(llama, [chat("a", "b")], columns={"reply": "b"})


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"instruction": "Read.", "context": "A tale.", "question": "Who?"}, "Read.\n\nA tale.\n\nWho?"),
        ({"instruction": "Read.", "context": "A tale.", "input": "Who?"}, "Read.\n\nWho?\n\nA tale."),
        ({"prompt": "Say: Who?", "question": "Who?"}, "Say: Who?"),
        ({"prompt": "Who?", "system": "", "images": "[]"}, "Who?"),
    ],
)
def test_each_part_of_a_prompt_appears_once(llama, tokenizer, row, asked):
    expected = tokenizer.apply_chat_template(chat(asked, "Me.")["messages"], tokenize=False)
    assert texts(prepare(llama, [row | {"completion": "Me."}])) == [expected]


def test_a_worked_solution_is_preferred_to_its_answer(llama, capsys):
    data = prepare(llama, [{"problem": "1+1?", "answer": "2", "solution": "One and one: 2"}])
    assert trained(data) == ["One and one: 2<|im_end|>"]
    assert "column 'answer' that is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "options", "said"),
    [
        (chat("a", "b", system="Be brief.") | {"system": "Be kind."}, {}, "only the turn is used"),
        ({"question": "a", "reasoning": "Hm.", "answer": "b"}, {"other_columns": "unused"}, "column 'reasoning'"),
        ({"chosen": "It is blue.", "rejected": "It is red."}, {"objective": "dpo"}, "without the template"),
        ({"chosen": TURNS, "rejected": [*TURNS[:2], WORSE]}, {"objective": "dpo"}, "pairs differ before"),
        ({"messages": [TURNS[1], WORSE | {"reasoning_content": "Hm."}]}, {"train_on": "all"}, "lose reasoning"),
    ],
)
def test_what_is_left_out_is_announced(llama, capsys, row, options, said):
    prepare(llama, [row], **options)
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("as_cell", [json.dumps, repr])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TURNS[:4], "chosen": TURNS, "rejected": [*TURNS[:4], WORSE]},
        {"prompt": "Two?", "chosen": TURNS, "rejected": [*TURNS[:4], WORSE]},
        {"messages": TURNS, "chosen": TURNS[4], "rejected": WORSE},
    ],
)
def test_a_pair_has_its_prompt_once_also_in_a_table(llama, tokenizer, row, as_cell):
    cells = {key: value if isinstance(value, str) else as_cell(value) for key, value in row.items()}
    prompt = tokenizer.apply_chat_template(TURNS[:4], add_generation_prompt=True, return_dict=False)
    expected = [(prompt, "Second.<|im_end|>"), (prompt, "Worse.<|im_end|>")]
    assert replies(prepare(llama, [row, cells], objective="dpo")) == expected * 2


def test_turns_as_python_prints_them_are_never_trained_as_text(llama):
    assert trained(prepare(llama, [{"prompt": repr(TURNS[:4]), "completion": repr(TURNS[4:])}])) == [
        "Second.<|im_end|>"
    ]
    row = {"prompt": str(np.array(TURNS[:4])), "completion": str(np.array(TURNS[4:]))}
    assert trained(prepare(llama, [row])) == ["Second.<|im_end|>"]
    abridged = np.array2string(np.array(TURNS), threshold=2, edgeitems=2)
    for row in ({"prompt": abridged, "completion": repr([WORSE])}, {"prompt": "Two?", "chosen": abridged}):
        with pytest.raises(UserError, match="Save the table as JSON Lines"):
            prepare(llama, [row])


def test_a_list_of_two_answers_is_a_pair_only_for_preferences(llama):
    rows = [{"instruction": "Name two.", "output": ["a", "b"]}]
    assert trained(prepare(llama, rows, objective="dpo")) == ["a<|im_end|>", "b<|im_end|>"]
    with pytest.raises(UserError, match=r"'output' is \['a', 'b'\], but must be text"):
        prepare(llama, rows)


@pytest.mark.parametrize("flag", [{"train": False}, {"training": False}, {"loss_mask": 0}])
def test_other_names_for_a_weight(llama, flag):
    assert trained(prepare(llama, [{"messages": [*TURNS[:2], TURNS[2] | flag, *TURNS[3:]]}])) == ["Second.<|im_end|>"]


def test_tools_in_the_system_turn_are_kept(llama):
    tools = [{"name": "weather"}]
    inside = {"messages": [TURNS[0] | {"tools": json.dumps(tools)}, *TURNS[1:]]}
    first, second = texts(prepare(llama, [inside, {"messages": TURNS, "tools": tools}]))
    assert first == second
    assert "weather" in first


def test_empty_documents_are_dropped_and_counted(tmp_path):
    save_tokenizer(tmp_path, None, bos="<s>")
    data = prepare(tmp_path, [{"text": text, "id": 1} for text in ("", " \n", "Hi!")])
    assert (texts(data), data.counts["untrained"]) == (["<s>Hi!</s>"], 2)
