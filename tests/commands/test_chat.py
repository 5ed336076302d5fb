import contextlib
import io
import sys

from transformers import AutoTokenizer

from shardtune.commands.chat import chat_with_run
from shardtune.config.export_options import ChatOptions
from shardtune.console import printable
from tests.support.commands import run_cli, run_ranks
from tests.support.reference import load_peft
from tests.support.runs import peft_run


def type_into_chat(run, text):
    sys.stdin = io.StringIO(text)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        chat_with_run(run, ChatOptions(max_new_tokens=12))
    return output.getvalue()


def test_replies_are_those_of_the_quantized_base_with_the_adapter(llama, tmp_path):
    run = peft_run(llama, tmp_path, {"quantization": "nf4", "system_prompt": "Be brief."})
    model, tokenizer = load_peft(llama, run, nf4=True).eval(), AutoTokenizer.from_pretrained(llama)
    messages, replies = [{"role": "system", "content": "Be brief."}], []
    for turn in ("Hello", "And then?"):
        messages.append({"role": "user", "content": turn})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(output).removesuffix(tokenizer.eos_token)})
        replies.append(printable(messages[-1]["content"]) + "\n")
    assert run_cli("chat", run, "--prompt", "Hello", "--max_new_tokens", 12).stdout == replies[0]
    assert run_ranks(1, type_into_chat, run, "Hello\n\nAnd then?\n") == ["".join(replies)]
