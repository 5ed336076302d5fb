"""Options agree with their answer, labels are told apart from verdicts, and advice trains what a data set means."""

import random

import numpy as np
import pytest
from datasets import ClassLabel, Dataset

from shardtune.config.options import Options
from shardtune.data.rows.messages import as_structure
from shardtune.data.sources import find_source
from shardtune.errors import UserError
from tests.data.rows.test_columns import END, PASSAGE, advice, exchange
from tests.support.chats import chat, prepare, texts, trained


def quiz(*answers, choices=("x", "y", "z")):
    return [{"question": "Q?", "choices": list(choices), "answer": answer} for answer in answers]


def labelled(*pairs):
    return [{"prompt": f"Text {n}", "completion": reply, "label": label} for n, (reply, label) in enumerate(pairs)]


def test_lists_that_numpy_printed_keep_their_items():
    generator = random.Random(0)
    pieces = ["a", " ", "'", '"', "\\", "\n", "array(", ", dtype=object", "] [", "é" * 30]
    for _ in range(200):
        items = ["".join(generator.choices(pieces, k=4)) for _ in range(3)]
        array = np.array(items, dtype=object)
        assert as_structure(str(array), "") == as_structure(str(items), "") == items
        assert as_structure(str({"text": array, "n": np.array([1, -2])}), "") == {"text": items, "n": [1, -2]}
    assert as_structure(str(np.array([1, -20, 3])), "") == [1, -20, 3]


def test_options_survive_to_csv(llama, tmp_path):
    Dataset.from_list(quiz("B")).to_csv(tmp_path / "quiz.csv")
    assert texts(prepare(llama, dataset=tmp_path / "quiz.csv")) == [exchange("Q?\n\nA. x\nB. y\nC. z", "B")]


@pytest.mark.parametrize("name", ["quiz.parquet", "saved"])
def test_stored_class_names_are_trained(llama, tmp_path, name):
    table, path = Dataset.from_list(quiz(1)).cast_column("answer", ClassLabel(names=list("ABC"))), tmp_path / name
    table.save_to_disk(path) if name == "saved" else table.to_parquet(path)
    assert texts(prepare(llama, dataset=path)) == [exchange("Q?\n\nA. x\nB. y\nC. z", "B")]
    assert texts(prepare(llama, dataset=path, other_columns="unused")) == [exchange("Q?", "1")]


@pytest.mark.parametrize(
    ("rows", "shown"),
    [
        (quiz(1, 2, 0), "0. x\n1. y\n2. z"),
        (quiz("1", "2", "3"), "1. x\n2. y\n3. z"),
        (quiz("1", "7", choices=["7", "1"]), "7\n1"),
        (quiz(1, 0, choices=["7", "1"]), "0. 7\n1. 1"),
    ],
)
def test_later_rows_tell_what_a_numeric_answer_counts_from(llama, rows, shown):
    assert texts(prepare(llama, rows))[0] == exchange(f"Q?\n\n{shown}", "1")


def test_a_numeric_answer_that_cannot_be_placed_is_refused(llama):
    shown = [texts(prepare(llama, quiz(1), columns=columns))[0] for columns in advice(llama, quiz(1))]
    assert shown == [exchange("Q?\n\n0. x\n1. y\n2. z", "1"), exchange("Q?\n\n1. x\n2. y\n3. z", "1")]
    with pytest.raises(UserError, match="row 2: the answer 3 is none of the 3 options"):
        prepare(llama, quiz(0, 3))


@pytest.mark.parametrize(
    "pairs",
    [
        [("negative", 0), ("positive", 1)],
        [("No.", False), ("Yes.", True)],
        [("It is negative.", "negative"), ("It is positive.", "positive")],
        [("ham", 0)] * 600 + [("spam", 1)] * 600,
    ],
)
def test_labels_that_mirror_the_reply_are_classes(llama, pairs):
    assert trained(prepare(llama, labelled(*pairs))) == [reply + END for reply, _ in pairs]


def test_a_reply_under_both_labels_shows_them_to_be_verdicts(llama):
    assert trained(prepare(llama, labelled(("no", 0), ("yes", 1), ("no", 1)))) == ["yes" + END, "no" + END]


@pytest.mark.parametrize(
    "rows",
    [
        labelled(("ham", 0), ("spam", 1)),
        labelled(("ham", "negative"), ("spam", "positive")),
        [chat("a", "ham", is_correct=False), chat("a", "spam", is_correct=True)],
    ],
)
def test_a_label_that_may_be_either_is_refused(llama, rows):
    leave, keep = advice(llama, rows)
    assert trained(prepare(llama, rows, columns=leave)) == ["spam" + END]
    assert trained(prepare(llama, rows, columns=keep)) == ["ham" + END, "spam" + END]


@pytest.mark.parametrize(
    "mark", [{"label": "rejected"}, {"label": "Thumbs down"}, {"label": "incorrect"}, {"desirable": False}]
)
def test_a_rejected_reply_is_not_trained(llama, mark):
    rows = [chat("2+2?", "5") | mark, chat("2+2?", "4", label="chosen")]
    assert trained(prepare(llama, rows)) == ["4" + END]
    assert len(prepare(llama, rows, other_columns="unused").train) == 2


@pytest.mark.parametrize("mark", [{"label": False}, {"ignore": True}, {"compute_loss": False}])
def test_a_rarer_mark_masks_its_turn(llama, mark):
    row = chat("2+2?", "5", "Sure?", "4")
    row["messages"][1] |= mark
    assert trained(prepare(llama, [row])) == ["4" + END]
    assert trained(prepare(llama, [row], other_columns="unused")) == ["5" + END, "4" + END]


def test_what_is_left_out_is_counted(llama, capsys):
    prepare(llama, [chat("a", "b", "c"), {"text": PASSAGE, "rating": 5}])
    notices = capsys.readouterr().err
    assert "1 rows have turns after their last reply" in notices
    assert "1 rows have a column 'rating' that is not used" in notices


def test_a_system_message_beside_a_conversation_is_its_system_turn(llama):
    given, spelled_out = chat("a", "b", system_message="Rhyme."), chat("a", "b", system="Rhyme.")
    assert texts(prepare(llama, [given])) == texts(prepare(llama, [spelled_out]))


@pytest.mark.parametrize(
    ("row", "prompt", "reply"),
    [
        ({"activity_label": "Roof", "ctx_a": "He", "ctx": "He is", "endings": ["up", "down"], "label": "1"},
         "He is\n\n0. up\n1. down", "1"),
        ({"question": "Q?", "opa": "x", "opb": "y", "cop": 0, "exp": PASSAGE, "choice_type": "single"},
         "Q?\n\n0. x\n1. y", "0"),
        ({"premise": "He runs.", "hypothesis": "He moves.", "label": 0}, "He runs.\n\nHe moves.", "0"),
        ({"question": "Q?", "solution": "1", "cot": None, "thinking_trajectories": ["Let me see."], "attempt": PASSAGE},
         "Q?", "<think>\nLet me see.\n</think>\n\n1"),
        ({"question": "Q?", "solution": "1", "a_thinking": "Let me see.", "b_thinking": "Well then."},
         "Q?", "<think>\nLet me see.\n</think>\n\n1"),
        ({"article": PASSAGE, "highlights": "Trams run.", "id": "1"}, PASSAGE, "Trams run."),
        ({"question": "Q?", "context": {"labels": ["B"], "contexts": [PASSAGE]}, "long_answer": "So.", "end": "yes"},
         f"Q?\n\n{PASSAGE}", "So."),
    ],
)  # fmt: skip
def test_the_first_advice_trains_what_the_data_set_means(llama, row, prompt, reply):
    assert texts(prepare(llama, [row], columns=advice(llama, [row])[0])) == [exchange(prompt, reply)]


@pytest.mark.parametrize("order", [1, -1])
def test_unanswerable_questions_are_left_out_and_counted(llama, capsys, order):
    rows = [{"context": "c", "question": "q", "answers": {"text": text}} for text in (["a"], [])][::order]
    assert trained(prepare(llama, rows, columns=advice(llama, rows)[0])) == ["a" + END]
    assert "1 rows are left out" in capsys.readouterr().err


def test_a_page_named_train_leaves_out_no_other(tmp_path):
    names = ["a.md", "b.md", "test.md", "train.md"]
    for name in names:
        (tmp_path / name).write_text(name)
    assert [path.name for path in find_source(str(tmp_path), Options()).files] == names
    (tmp_path / "train.txt").write_text("Which?")
    with pytest.raises(UserError, match=r"train\.txt may be the training split"):
        find_source(str(tmp_path), Options())
    (tmp_path / "train.txt").rename(tmp_path / "rail.txt")
    assert len(find_source(str(tmp_path), Options()).files) == 5


ASKED = {"role": "user", "content": "q"}
VERTEX = [{"role": "user", "parts": [{"text": "q"}]}, {"parts": [{"text": "a"}]}]
HIDDEN = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "a"}]
CANDIDATES = [
    {"content": [{"text": "b"}], "preferenceLabel": "Non-Preferred"},
    {"content": [{"text": "a"}], "preferenceLabel": "Preferred"},
]


@pytest.mark.parametrize(
    "row",
    [
        {"contents": VERTEX, "toolConfig": {"functionCallingConfig": {"mode": "ANY"}}},
        {"messages": [ASKED, {"role": "assistant", "content": HIDDEN}]},
        {"messages": [ASKED, {"role": "assistant", "content": None, "refusal": "a"}]},
        {"messages": [ASKED, {"role": "assistant", "candidates": CANDIDATES}]},
    ],
)
def test_rarer_rows_of_the_services(llama, row):
    assert texts(prepare(llama, [row])) == [exchange("q", "a")]


def test_the_reply_after_a_result_is_trained(llama):
    call = {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {}}}]}
    result = {"parts": [{"functionResponse": {"name": "f", "response": {"x": 1}}}]}
    assert trained(prepare(llama, [{"contents": [VERTEX[0], call, result, VERTEX[1]]}]))[-1] == "a" + END
    mixed = {"role": "user", "content": [{"toolResult": {"content": [{"json": {"x": 1}}, {"text": "more"}]}}]}
    assert '{"x": 1}\nmore' in texts(prepare(llama, [{"messages": [ASKED, call, mixed, VERTEX[1]]}]))[0]
