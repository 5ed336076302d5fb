"""The tokenizer that a run saves gives the prompts that were trained, and shows the words that were added."""

import pytest
from transformers import AutoTokenizer

from tests.data.chat.test_labels import inference_prompt
from tests.support.chats import chat, prepare, replies, save_tokenizer, texts, trained
from tests.support.models import CHAT_TEMPLATE

ROW = {"prompt": "The answer?", "completion": " 42."}


def saved(data, folder):
    data.tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("bos", [None, "<s>"])
@pytest.mark.parametrize(
    ("template", "row", "options", "is_raw"),
    [
        (CHAT_TEMPLATE, ROW, {}, False),
        (CHAT_TEMPLATE, ROW, {"text_prompts": "raw"}, True),
        (CHAT_TEMPLATE, ROW, {"chat_template": "none"}, True),
        (CHAT_TEMPLATE, {"question": "The answer?", "answer": " 42."}, {"chat_template": "none"}, True),
        (CHAT_TEMPLATE, chat("The answer?", " 42."), {"chat_template": "none"}, True),
        (CHAT_TEMPLATE, chat("The answer?", " 42."), {"text_prompts": "raw"}, False),
        (None, ROW, {}, True),
        (None, ROW, {"chat_template": "plain"}, False),
    ],
)
def test_the_saved_template_gives_the_trained_prompt(tmp_path, template, row, options, is_raw, bos):
    base = save_tokenizer(tmp_path / "base", template, bos=bos)
    data = prepare(tmp_path / "base", [row], **options)
    ((prompt, _),) = replies(data)
    assert prompt == inference_prompt(saved(data, tmp_path / "run"), chat("The answer?")["messages"])
    assert (data.train[0].sequences[0].input_ids.tolist() == base.encode("The answer? 42.</s>")) == is_raw
    assert replies(prepare(tmp_path / "base", [row], adapter=str(tmp_path / "run"))) == replies(data)


@pytest.mark.parametrize("rows", [[{"text": "Hello there."}], [ROW, chat("a", "b")]])
def test_the_template_stays_unless_every_prompt_was_raw(llama, rows):
    assert prepare(llama, rows, text_prompts="raw").tokenizer.chat_template == CHAT_TEMPLATE


def test_text_pairs_go_through_the_template(llama):
    data = prepare(llama, [{"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."}], objective="dpo")
    prompt = inference_prompt(data.tokenizer, chat("Sky?")["messages"])
    assert replies(data) == [(prompt, "Blue.<|im_end|>"), (prompt, "Red.<|im_end|>")]


def test_a_raw_prompt_follows_the_system_prompt(llama):
    data = prepare(llama, [ROW], chat_template="none", system_prompt="Be brief. ")
    assert (texts(data), trained(data)) == (["Be brief. The answer? 42.<|im_end|>"], [" 42.<|im_end|>"])


@pytest.mark.parametrize("was_special", [False, True])
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_added_words_show_in_replies_and_turn_markers_do_not(tmp_path, was_special, sentencepiece):
    added = ["<|im_start|>", "<|GOOD|>", "<|im_end|>", "<think>"]
    special = save_tokenizer(tmp_path / "base", None, sentencepiece=sentencepiece)
    special.add_tokens(added, special_tokens=True)
    if was_special:
        special.add_special_tokens({"extra_special_tokens": added})
        special.save_pretrained(tmp_path / "base")
    row = chat("Soup <|GOOD|> ?", "<think><|GOOD|>")
    data = prepare(tmp_path / "base", [row], chat_template="chatml", added_tokens=added)
    for tokenizer in (data.tokenizer, saved(data, tmp_path / "run")):
        assert data.train[0].sequences[0].input_ids.tolist() == special.encode(
            tokenizer.apply_chat_template(row["messages"], tokenize=False)
        )
        ids = tokenizer.convert_tokens_to_ids(added)
        assert tokenizer.decode(ids, skip_special_tokens=True) == "<|GOOD|><think>"
        assert [tokenizer.added_tokens_decoder[index].special for index in ids] == [True, False, True, False]


def test_a_reserved_token_that_the_replies_use_shows_too(tmp_path):
    base = save_tokenizer(tmp_path / "base", CHAT_TEMPLATE)
    base.add_tokens(["<|reserved_0|>", "<|reserved_1|>"], special_tokens=True)
    base.save_pretrained(tmp_path / "base")
    data = prepare(tmp_path / "base", [chat("<|reserved_1|>", "<|reserved_0|>")])
    ids = data.train[0].sequences[0].input_ids
    shown = saved(data, tmp_path / "run").decode(ids, skip_special_tokens=True)
    assert shown == "user\n\nassistant\n<|reserved_0|>\n"


def test_mixed_prompts_are_announced_with_a_way_out(tmp_path, capsys):
    save_tokenizer(tmp_path, None)
    prepare(tmp_path, [ROW, chat("a", "b")])
    assert "1 text prompts are joined raw" in capsys.readouterr().err
    assert all(
        text.startswith("### User") for text in texts(prepare(tmp_path, [ROW, chat("a", "b")], chat_template="plain"))
    )
