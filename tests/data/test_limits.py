"""A long conversation costs what is kept of it, and a template cannot run away."""

import tracemalloc

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from shardtune.data.chat import sandbox, template
from shardtune.errors import UserError
from tests.data.chat.test_labels import TEMPLATES, TOOL, tool_chat, trl_template, with_template
from tests.support.chats import chat, prepare, texts
from tests.support.models import CHAT_TEMPLATE


def conversation(turns):
    return chat(*(f"Turn {number}." for number in range(turns)))


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
def test_a_long_conversation_is_rendered_only_as_far_as_it_is_kept(tmp_path, monkeypatch, capsys, name):
    with_template(tmp_path, name)
    rendered, render = [], template.ChatTemplate.render

    def counted(self, messages, *rest):
        rendered.append(len(messages))
        return render(self, messages, *rest)

    monkeypatch.setattr(template.ChatTemplate, "render", counted)
    prepare(tmp_path, [conversation(2000)], max_length=256)
    assert sum(rendered) < 2 * 2000
    assert "more replies lie beyond max_length" in capsys.readouterr().err


@pytest.mark.parametrize("overlong", ["cut", "drop", "cut_turns"])
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "mistral_nemo"])
def test_stopping_early_changes_no_example(tmp_path, monkeypatch, name, overlong):
    with_template(tmp_path, name, bos="<s>")
    rows = [chat(*"ab"), conversation(60) | {"system": "Be brief."}]
    early = texts(prepare(tmp_path, rows, max_length=200, overlong=overlong))
    monkeypatch.setattr(template, "_FEW_REPLIES", 60)
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "other"))
    assert early == texts(prepare(tmp_path, rows, max_length=200, overlong=overlong))


def test_a_history_counts_towards_the_limit_on_turns(llama):
    with pytest.raises(UserError, match="'history' has 2,002 turns, over the limit"):
        prepare(llama, [{"instruction": "a", "output": "b", "history": [["c", "d"]] * 1000}])


LOOP = "{% for _ in range(99999) %}"


@pytest.mark.parametrize(
    "program",
    [
        LOOP * 3 + "{% endfor %}" * 3,
        LOOP + "{% for _ in range(99999) if false %}{% endfor %}{% endfor %}",
        LOOP * 2 + "Words." + "{% endfor %}" * 2,
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('a') }}",
        "{% set n = namespace(s='a') %}" + LOOP + "{% set n.s = n.s + n.s %}{% endfor %}",
        "{% set n = namespace(s='a') %}" + LOOP + "{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
        "{% set s %}" + LOOP + "{{ 'a' * 99999 }}{% endfor %}{% endset %}",
        "{{ 'a' * 10**9 }}",
        "{{ (['a' * 99999] * 9999) | length }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10**9) }}",
        "{{ 'a'.ljust(10**9) }}",
        "{{ '%999999999s' % 'a' }}",
        "{{ '{:{}}'.format('a', 10**9) }}",
        "{{ ('a' * 99999).replace('a', 'b' * 9999) }}",
        "{{ range(99999) | map('string') | join('b' * 9999) }}",
        "{{ messages | tojson(indent=10**8) }}",
        "{{ 'a' * 10**9 if messages[0].content == 'Now.' }}",
    ],
)
def test_a_template_that_runs_away_is_stopped(llama, monkeypatch, program):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    prepare(llama, [chat("a", "b")])
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"chat_template: the template (runs for|builds)"):
            prepare(llama, [chat("Now.", "b")], chat_template=program + CHAT_TEMPLATE)
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


def test_the_limits_change_nothing_that_published_templates_write():
    with_call = tool_chat({"city": "Oslo"}, [TOOL])["messages"]
    with_call[1]["content"] = ""
    long = chat("A long line, 100% {of} it.\n" * 50000, "Yes.", system="Be brief.")["messages"]
    compared = 0
    for name in [*(in_trl for in_trl, *_ in TEMPLATES.values()), "gemma4", "glm4moe", "cohere2", "qwen3_8"]:
        text = trl_template(name)
        limited = sandbox.LimitedTemplate(text)
        for messages, tools in ((with_call, [TOOL]), (long, None)):
            shared = {"tools": tools, "bos_token": "<s>", "eos_token": "</s>", "strftime_now": str}
            try:
                (expected,), _ = render_jinja_template([messages], chat_template=text, **shared)
            except (TemplateError, TypeError):
                continue
            variables = shared | {"messages": messages, "documents": None, "add_generation_prompt": False}
            assert limited.render(variables) == expected, name
            compared += 1
    assert compared > 20
