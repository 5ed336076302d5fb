"""Every column of a row is used, is bookkeeping, is listed as unused, or is refused with advice that works."""

import json
import random
import re
import shlex

import pytest

from shardtune.config.given import as_mapping
from shardtune.errors import UserError
from tests.support.chats import chat, prepare, texts, trained

END = "<|im_end|>"
PASSAGE = "The tram runs every ten minutes on weekdays."
ASK = {"question": "How often?", "answer": "B"}


def exchange(prompt, reply):
    return f"<|im_start|>user\n{prompt}{END}\n<|im_start|>assistant\n{reply}{END}\n"


def advice(model, rows, **options):
    """Each `--columns` of the refusal, as the command line would read it."""
    with pytest.raises(UserError) as refusal:
        prepare(model, rows, **options)
    typed = re.findall(r"""--columns ((?:'[^']*'|"'")+) """, str(refusal.value))
    return [as_mapping(shlex.split(text)[0]) for text in typed]


@pytest.mark.parametrize(
    ("row", "prompt", "reply"),
    [
        ({"text": "Late.", "label": "DELIVERY"}, "Late.", "DELIVERY"),
        ({"text": "Late.", "label": 0, "id": 3}, "Late.", "0"),
        ({"text": "Late.", "label": 0, "label_text": "delivery"}, "Late.", "delivery"),
        ({"Text": "Late.", "Response": "Sorry."}, "Late.", "Sorry."),
        ({"input_text": "Late.", "output_text": "Sorry."}, "Late.", "Sorry."),
        (ASK | {"context": "Trams.", "options": ["(A) x", "(B) y"]}, "How often?\n\nTrams.\n\n(A) x\n(B) y", "B"),
        (ASK | {"passage": PASSAGE}, f"How often?\n\n{PASSAGE}", "B"),
        (ASK | {"choices": ["no", "yes"]}, "How often?\n\nA. no\nB. yes", "B"),
        (ASK | {"choices": '["no", "yes"]'}, "How often?\n\nA. no\nB. yes", "B"),
        (ASK | {"options": {"A": "no", "B": "yes"}}, "How often?\n\nA. no\nB. yes", "B"),
        (ASK | {"A": "no", "B": "yes", "C": None}, "How often?\n\nA. no\nB. yes", "B"),
        (ASK | {"option_b": "yes", "option_a": "no"}, "How often?\n\nA. no\nB. yes", "B"),
        ({"question": "Q?", "choices": ["no", "yes"], "answer": 0}, "Q?\n\n0. no\n1. yes", "0"),
        (ASK | {"options": ["E. coli", "S. aureus"]}, "How often?\n\nA. E. coli\nB. S. aureus", "B"),
        (ASK | {"options": ["A. Christie", "J. Austen"]}, "How often?\n\nA. A. Christie\nB. J. Austen", "B"),
        (ASK | {"options": ["A)1", "B)2"]}, "How often?\n\nA)1\nB)2", "B"),
        (ASK | {"answer_a": "no", "answer_b": "yes"}, "How often?\n\nA. no\nB. yes", "B"),
        ({"instruction": "Translate", "source": "Yes", "target": "Oui"}, "Translate\n\nYes", "Oui"),
        ({"instruction": "Translate", "input_text": "Yes", "output": "Oui"}, "Translate\n\nYes", "Oui"),
        ({"question": "Q?", "choices": {"text": ["x"], "label": ["1"]}, "answerKey": "1"}, "Q?\n\n1. x", "1"),
        ({"question": "Q? (A) x (B) y", "choices": ["x", "y"], "answer": "B"}, "Q? (A) x (B) y", "B"),
        ({"question": "Is x or y?", "choices": ["x", "y"], "answer": "B"}, "Is x or y?\n\nA. x\nB. y", "B"),
        ({"Question": "Why?", "Complex_CoT": "Wet.", "Response": "So."}, "Why?", "<think>\nWet.\n</think>\n\nSo."),
        (chat("Why?", "So.", reasoning="<think>Wet.</think>"), "Why?", "<think>\nWet.\n</think>\n\nSo."),
        (ASK | {"reasoning": "on"}, "How often?", "B"),
        (ASK | {"text": "### Instruction: How often? ### Response: B"}, "How often?", "B"),
    ],
)  # fmt: skip
def test_a_column_whose_role_is_clear_is_used(llama, row, prompt, reply):
    data = prepare(llama, [row])
    assert texts(data) == [exchange(prompt, reply)]
    assert trained(data) == [reply + END]


def test_bookkeeping_is_silent_and_the_rest_is_listed_once(llama, capsys):
    kept = {"id": 1, "source": "web", "createdAt": "2020-01-01", "quality_score": 0.5, "Unnamed: 0": 0, "empty": ""}
    turns = [turn | {"mood": "calm", "message_id": 7} for turn in chat("a", "b")["messages"]]
    prepare(llama, [ASK | kept | {"difficulty": "easy"}] * 3 + [{"messages": turns}, {"text": "Hello."} | kept])
    assert capsys.readouterr().err.splitlines() == [
        "rows: 3 rows have a column 'difficulty' that is not used (see --columns).",
        "rows: 1 rows have turns with a key 'mood' that is not used.",
    ]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (ASK | {"blurb": PASSAGE}, PASSAGE),
        (ASK | {"it's, a=b": PASSAGE, "passage": "Trams."}, PASSAGE),
        (ASK | {"facts": [PASSAGE], "options": ["no", "yes"]}, PASSAGE),
        (ASK | {"source": PASSAGE * 2}, PASSAGE),
        (ASK | {"file": PASSAGE}, PASSAGE),
        (ASK | {"reference_text": PASSAGE}, PASSAGE),
        (ASK | {"clinical_notes": PASSAGE}, PASSAGE),
        (ASK | {"candidates": ["Rome", "Oslo"]}, "B. Oslo"),
        (ASK | {"possible_answers": ["Rome", "Oslo"]}, "B. Oslo"),
        ({"instruction": "Is this comment a toxic one?", "comment": PASSAGE, "output": "no"}, PASSAGE),
        ({"instruction": "Translate", "text": "Hello", "output": "Bonjour"}, "Hello"),
        (chat("How often?", "Often.", knowledge=PASSAGE), PASSAGE),
        (ASK | {"explanation": "It says so."}, "It says so."),
        ({"instruction": "Rate it.", "text": "Loved it.", "output": "5"}, "Loved it."),
        ({"text": "Late.", "category": "DELIVERY", "id": 1}, "DELIVERY"),
        ({"text": "Late again today.", "summary": "Tardy", "url": "x"}, "Tardy"),
        (chat("How often?", "Often.", context=PASSAGE), PASSAGE),
        (chat("How often?", "Often.", system="Be brief.", documents=PASSAGE), PASSAGE),
    ],
)
def test_an_unclear_column_is_refused_with_a_way_to_use_it_and_a_way_to_leave_it(llama, row, text):
    use, leave = advice(llama, [row])
    assert text in texts(prepare(llama, [row], columns=use))[0]
    assert text not in texts(prepare(llama, [row], columns=leave))[0]
    assert text not in texts(prepare(llama, [row], other_columns="unused"))[0]


@pytest.mark.parametrize(
    ("row", "options", "replies"),
    [
        ({"id": "7", "Q": "a", "The Reply": "b"}, {}, ["b"]),
        ({"source": "a", "tgt": "b"}, {}, ["b"]),
        ({"Type": "x", "Question": "a", "Best Answer": "b", "Incorrect Answers": "c"}, {}, ["b"]),
        ({"topic": "x", "user": "a", "bad": "c", "better": "b"}, {"objective": "dpo"}, ["b", "c"]),
        ({"prompt": "a", "text": "b"}, {}, ["b"]),
        ({"sentence": "a", "label": "b"}, {}, ["b"]),
        ({"translation": {"en": "a", "de": "b"}}, {}, ["b"]),
        ({"context": "c", "question": "a", "answers": {"text": ["b"], "answer_start": [0]}}, {}, ["b"]),
        ({"dialog": chat("a", "b")["messages"], "topic": "c"}, {}, ["b"]),
        ({"contents": "b c", "id": 1}, {}, ["b c"]),
        ({"Q": "a", "A": "b"}, {"columns": {"prompt": "Q", "completion": "Typo"}}, ["b"]),
        ({"prompt": "a", "good": "b", "poor": "c"}, {"objective": "dpo"}, ["b", "c"]),
    ],
)
def test_a_row_of_no_known_form_gets_columns_that_read_it(llama, row, options, replies):
    (columns,) = advice(llama, [row], **options)
    assert trained(prepare(llama, [row], **options | {"columns": columns})) == [reply + END for reply in replies]


@pytest.mark.parametrize(("row", "options"), [({"prompt": "a"}, {}), (chat("a", "b"), {"objective": "dpo"})])
def test_no_columns_are_advised_where_none_would_work(llama, row, options):
    assert advice(llama, [row], **options) == []


@pytest.mark.parametrize("columns", [{}, {"prompt": "question", "completion": "answer"}])
@pytest.mark.parametrize(
    "media",
    [{"image_path": "pictures/0.png"}, {"imageUrl": "x"}, {"figure": ["0.JPG"]}, {"file_name": "0.wav"},
     {"scan": {"bytes": b"x"}}, {"image_1": "x"}, {"url": "https://x.example/a.jpg?w=200"},
     {"file_name": "IMG_1.HEIC"}, {"figure": "a.svg"}],
)  # fmt: skip
def test_a_row_is_never_trained_without_its_media(llama, media, columns):
    with pytest.raises(UserError, match=f"{next(iter(media))!r} holds media"):
        prepare(llama, [ASK | media], columns=columns)


def test_media_in_a_turn_is_refused_and_a_mention_of_it_is_not(llama):
    row = chat("Which colour?", "Red.")
    row["messages"][0]["images"] = ["aGk="]
    with pytest.raises(UserError, match="'images' holds media"):
        prepare(llama, [row])
    rows = [{"text": "A page.", "url": "a/0.png"}, ASK | {"has_image": "no", "image_path": None}]
    assert len(prepare(llama, rows).train) == 2
    assert trained(prepare(llama, [ASK | {"image": "0.png"}], columns={"media": ""})) == ["B" + END]


@pytest.mark.parametrize("false", [False, 0, 0.0, -1, "0", "False", " FALSE", "no", "undesirable"])
def test_supervised_tuning_leaves_out_undesirable_replies(llama, capsys, false):
    rows = [chat("2+2?", "4", label=1), chat("3+3?", "7", label=false), ASK | {"kto_tag": false}]
    assert trained(prepare(llama, rows)) == ["4" + END]
    assert "2 rows are left out, since their label is false" in capsys.readouterr().err


def test_labels_that_are_classes_drop_no_row(llama):
    rows = [ASK | {"label": label} for label in (0, 1, 2)]
    (columns,) = advice(llama, rows)
    assert len(prepare(llama, rows, columns=columns).train) == 3


def test_a_mask_beside_the_turns_is_not_passed_over(llama):
    assert trained(prepare(llama, [{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}])) == trained(
        prepare(llama, [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}])
    )
    rows = [chat("a", "b", weight=0), chat("a", "c", weight=1)]
    use, _ = advice(llama, rows)
    assert trained(prepare(llama, rows, columns=use)) == ["c" + END]
    assert advice(llama, [chat("a", "b", loss_mask=[0, 0])]) == [{"messages": "messages"}]


def test_patterns(llama):
    row = {"q": "Which {a}?", "options": ["x", "y"], "context": "Unused.", "why": "Hm.", "a": {"key": 1}, "e": None}
    columns = as_mapping(r'prompt=Read, then pick: {q}\n{options}{e},reasoning=why,completion={{"pick": {a.key}}}')
    assert texts(prepare(llama, [row], columns=columns)) == [
        exchange("Read, then pick: Which {a}?\nx\ny", '<think>\nHm.\n</think>\n\n{"pick": 1}')
    ]


@pytest.mark.parametrize("name", ["q.__class__", "q!r", "q:>9", "q[0]", "7*7", "q.upper()", "typo"])
def test_a_pattern_is_never_evaluated(llama, name):
    with pytest.raises(UserError, match=f"row has no .*{re.escape(repr(name))}"):
        prepare(llama, [{"q": "a", "answer": "b"}], columns={"prompt": f"{{q}} {{{name}}}"})


def test_a_pattern_puts_in_any_text_unchanged(llama):
    generator = random.Random(0)
    pieces = ["{a}", "{b}", "{{", "}", "\\n", "\\1", "%s", "{0.__class__}", "$x", "é"]
    rows = [{key: "".join(generator.choices(pieces, k=4)) for key in "abc"} for _ in range(100)]
    data = prepare(llama, rows, columns={"prompt": "{a}\\t{b}", "completion": "{c}"})
    assert texts(data) == [exchange(f"{row['a']}\t{row['b']}", row["c"]) for row in rows]


def test_named_columns_get_nothing_added(llama, capsys):
    row = ASK | {"options": json.dumps(["no", "yes"]), "reasoning": "Hm."}
    data = prepare(llama, [row], columns={"prompt": "question", "completion": "answer"})
    assert texts(data) == [exchange("How often?", "B")]
    assert re.findall("column '(.*)' that is not used", capsys.readouterr().err) == ["options", "reasoning"]
    assert texts(prepare(llama, [{"text": "Late.", "label": "X"}], other_columns="unused")) == ["Late." + END]
