"""The chat template of an export. Servers know only the template, so it must also do what training did around it."""

from copy import copy

from transformers import PreTrainedTokenizerBase

from shardtune.data.chat.prompts import Prompts
from shardtune.data.chat.template import ASKED, PROBE, REPLY, USER, probe_calls
from shardtune.data.rows.messages import to_json

# Each step rewrites `messages` as `ChatRewriter` does, in Jinja that llama.cpp runs too.
_DEFAULT_SYSTEM = """\
{%- if messages[0]['role'] != 'system' %}
    {%- set messages = [{'role': 'system', 'content': PROMPT}] + messages %}
{%- endif %}
"""
_TOOLS_AS_TEXT = r"""{%- if tools %}
    {%- set listed = namespace(lines=[]) %}
    {%- for tool in tools %}
        {%- set listed.lines = listed.lines + [tool | tojson] %}
    {%- endfor %}
    {%- set listing = BEFORE + (listed.lines | join('\n')) + AFTER %}
    {%- if messages[0]['role'] == 'system' %}
        {%- set messages = [{'role': 'system', 'content': messages[0]['content'] + '\n\n' + listing}] + messages[1:] %}
    {%- else %}
        {%- set messages = [{'role': 'system', 'content': listing}] + messages %}
    {%- endif %}
    {%- set tools = none %}
{%- endif %}
"""
_CALLS_AS_TEXT = r"""{%- set shown = namespace(turns=[], lines=[]) %}
{%- for turn in messages %}
    {%- if turn['tool_calls'] %}
        {%- set shown.lines = [turn['content']] if turn['content'] else [] %}
        {%- for call in turn['tool_calls'] %}
            {%- set written = {'name': call['function']['name'], 'arguments': call['function']['arguments']} %}
            {%- set shown.lines = shown.lines + ['<tool_call>\n' + (written | tojson) + '\n</tool_call>'] %}
        {%- endfor %}
        {%- set shown.turns = shown.turns + [{'role': 'assistant', 'content': shown.lines | join('\n')}] %}
    {%- else %}
        {%- set shown.turns = shown.turns + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = shown.turns %}
"""
_AS_USER_TURNS = """\
{%- set shown = namespace(turns=[], joins=false) %}
{%- for turn in messages %}
    {%- set is_moved = CONDITION %}
    {%- set text = (BEFORE + turn['content'] + AFTER) if is_moved else turn['content'] %}
    {%- set follows_user = shown.turns and shown.turns[-1]['role'] == 'user' %}
    {%- if (is_moved and follows_user) or (shown.joins and turn['role'] == 'user') %}
        {%- set joined = {'role': 'user', 'content': shown.turns[-1]['content'] + SEPARATOR + text} %}
        {%- set shown.turns = shown.turns[:-1] + [joined] %}
        {%- set shown.joins = true %}
    {%- else %}
        {%- set shown.turns = shown.turns + [{'role': 'user', 'content': text} if is_moved else turn] %}
        {%- set shown.joins = is_moved %}
    {%- endif %}
{%- endfor %}
{%- set messages = shown.turns %}
"""
_SYSTEM = {"role": "system", "content": PROBE}
_SYSTEM_PLACES = {
    "loop.first and not loop.last and messages[1]['role'] != 'assistant'": [_SYSTEM, USER],
    "loop.first and (loop.last or messages[1]['role'] == 'assistant')": [_SYSTEM, REPLY, USER],
    "not loop.first": [USER, REPLY, _SYSTEM, USER],
}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def with_served_template(prompts: Prompts) -> PreTrainedTokenizerBase:
    """Return the run's tokenizer.

    Its template gains the run's system prompt, and a place for what it could not show.
    """
    served = copy(prompts.tokenizer)
    templates, preamble = served.chat_template, "".join(_steps(prompts))
    if isinstance(templates, dict):
        served.chat_template = {name: preamble + template for name, template in templates.items()}
    else:
        served.chat_template = preamble + templates
    return served


def _steps(prompts: Prompts) -> list[str]:
    """Return the Jinja steps to put before the template: one for each rewriting that training did."""
    steps = [_filled(_DEFAULT_SYSTEM, PROMPT=prompts.system_prompt)] if prompts.system_prompt else []
    if prompts.used_tools:
        tools = [{"type": "function", "function": {"name": "f"}}]
        chat = prompts.adapted([USER, probe_calls("f"), {"role": "tool", "content": PROBE}], tools)
        if not chat.tools:
            listing = chat.messages[0]["content"].removesuffix(f"\n\n{ASKED}")
            before, _, after = listing.partition(to_json(tools[0]))
            steps.append(_filled(_TOOLS_AS_TEXT, BEFORE=before, AFTER=after))
        if not any("tool_calls" in turn for turn in chat.messages):
            steps.append(_CALLS_AS_TEXT)
        if (result := chat.messages[-1])["role"] == "user":
            before, _, after = result["content"].partition(PROBE)
            steps.append(_as_user_turns("turn['role'] == 'tool'", "\n", before, after))
    if moved := [place for place, turns in _SYSTEM_PLACES.items() if _SYSTEM not in prompts.adapted(turns).messages]:
        steps.append(_as_user_turns(f"turn['role'] == 'system' and (({') or ('.join(moved)}))", "\n\n"))
    return steps


def _as_user_turns(condition: str, separator: str, before: str = "", after: str = "") -> str:
    """Return a step that makes the turns that meet `condition` the user's, and joins them to their neighbours."""
    return _filled(_AS_USER_TURNS.replace("CONDITION", condition), BEFORE=before, AFTER=after, SEPARATOR=separator)


def _filled(step: str, **texts: str) -> str:
    """Return the step with a Jinja string in place of each name."""
    for name, text in texts.items():
        step = step.replace(name, f'"{text.translate(_ESCAPES)}"')
    return step
