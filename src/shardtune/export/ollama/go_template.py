"""A `TurnFormat` as a Go template, which is what Ollama renders prompts with."""

import re
from collections import defaultdict

from shardtune.export.ollama.turn_format import ARGUMENTS, CALL_ID, SYSTEM, TOOLS, Seam, TurnFormat

# Go has no function for these. `len (slice . 1)` is its way to subtract one.
_TEXT_STYLES = r"""{{- define "plain" }}{{ . }}{{ end }}
{{- define "escaped" }}{{ $quoted := slice (printf "%q" .) 1 }}{{ slice $quoted 0 (len (slice $quoted 1)) }}{{ end }}
{{- define "left-trimmed" }}
  {{- if and . (le (index . 0) 32) }}{{ template "left-trimmed" slice . 1 }}{{ else }}{{ . }}{{ end }}
{{- end }}
{{- define "trimmed" }}
  {{- if and . (le (index . (len (slice . 1))) 32) }}{{ template "trimmed" slice . 0 (len (slice . 1)) }}
  {{- else }}{{ template "left-trimmed" . }}{{ end }}
{{- end }}
"""
_DROP_REASONING = r"""
    {{- if and (eq .Role "assistant") (eq $place "earlier") }}{{ $whole := $content }}
      {{- range $at := len $whole }}{{ $rest := slice $whole $at }}
        {{- if eq (printf "%.8s" $rest) "</think>" }}{{ $content = slice $rest 8 }}
        {{- else if and (ne $content $whole) (eq $content $rest) (eq (index $rest 0) 10) }}
          {{- $content = slice $rest 1 }}
        {{- end }}
      {{- end }}
    {{- end }}"""
# A conversation that ends with a reply is left open, since Ollama then continues that reply.
_TURNS = r"""{{- $system := <system> }}{{ $question := -1 }}{{ $last := 0 }}{{ $first := "" }}
{{- range $index, $turn := .Messages }}{{ $last = $index }}
  {{- if eq .Role "user" }}{{ $question = $index }}{{ end }}
  {{- if and (eq $index 0) (eq .Role "system") }}{{ $system = .Content }}
  {{- else if not $first }}{{ $first = .Role }}{{ end }}
{{- end }}
{{- $previous := "start" }}{{ $place := "" }}{{ $arguments := "" }}{{ $id := "" }}
{{- range $index, $turn := .Messages }}
  {{- if eq $index $last }}{{ $place = "last" }}
  {{- else if lt $index $question }}{{ $place = "earlier" }}
  {{- else if eq $index $question }}{{ $place = "question" }}
  {{- else }}{{ $place = "answer" }}{{ end }}
  {{- if and (or $index (ne .Role "system")) (or .Content (not $turn.ToolCalls)) }}{{ $content := .Content }}<reasoning>
    <turn>
    {{- $previous = .Role }}{{ $id = .ToolCallID }}
  {{- end }}
  {{- range .ToolCalls }}
    <call>{{ .Function.Name }}
    {{- $previous = "call" }}{{ $arguments = .Function.Arguments }}{{ $id = .ID }}
  {{- end }}
{{- end }}
{{- if eq $previous "start" }}<greeting>
{{- else if ne $previous "assistant" }}<end>{{ end }}"""
# Ollama's own JSON has no spaces and escapes `<`, so the template writes its own. A name's number is its depth.
_JSON = r"""{{- define "value<depth>" }}{{ $type := printf "%T" . }}
  {{- if eq $type "string" }}{{ printf "%q" . }}
  {{- else if eq $type "api.ToolProperty" }}{{ template "property<depth>" . }}
  {{- else if not . }}{{ json . }}
  {{- else if eq (printf "%.2s" $type) "[]" }}[
    {{- range $index, $item := . }}{{ if $index }}<comma>{{ else }}<open>{{ end }}{{ template "value<inner>" . }}
    {{- end }}<close>]
  {{- else if eq (printf "%.3s" $type) "map" }}{{ template "object<depth>" . }}
  {{- else }}{{ json . }}{{ end }}
{{- end }}
{{- define "object<depth>" }}{{ "{" }}{{ $more := false }}
  {{- range $key, $item := . }}{{ if $more }}<comma>{{ else }}<open>{{ end }}{{ $more = true }}
    {{- printf "%q: " $key }}{{ template "value<inner>" . }}
  {{- end }}{{ if $more }}<close>{{ end }}{{ "}" }}
{{- end }}
{{- define "property<depth>" }}{{ "{" }}{{ $before := <opening> }}
  {{- with .AnyOf }}{{ $before }}"anyOf": {{ template "value<inner>" . }}{{ $before = <separator> }}{{ end }}
  {{- with .Type }}{{ $before }}"type": {{ json . }}{{ $before = <separator> }}{{ end }}
  {{- with .Items }}{{ $before }}"items": {{ template "value<inner>" . }}{{ $before = <separator> }}{{ end }}
  {{- with .Enum }}{{ $before }}"enum": {{ template "value<inner>" . }}{{ $before = <separator> }}{{ end }}
  {{- with .Description }}{{ $before }}"description": {{ printf "%q" . }}{{ $before = <separator> }}{{ end }}
  {{- with .Properties }}{{ $before }}"properties": {{ template "object<inner>" .ToMap }}{{ end }}
  {{- with .Required }}<comma>"required": {{ template "value<inner>" . }}{{ end }}<close>{{ "}" }}
{{- end }}
"""
_TOOL = r"""{{- define "tool" }}{{ "{" }}<open0>"type": "function"<comma0>"function": {{ "{" }}
  {{- with .Function }}<open1>"name": {{ printf "%q" .Name }}
    {{- with .Description }}<comma1>"description": {{ printf "%q" . }}{{ end }}
    {{- with .Parameters }}{{ if or .Type .Properties }}<comma1>"parameters": {{ "{" }}
      {{- "" }}<open2>"type": {{ printf "%q" .Type }}
      {{- "" }}<comma2>"properties": {{ template "object<properties>" .Properties }}
      {{- if ne (json .Required) "null" }}<comma2>"required": {{ template "value<properties>" .Required }}{{ end }}
      {{- "" }}<close2>{{ "}" }}
    {{- end }}{{ end }}
  {{- end }}<close1>{{ "}" }}<close0>{{ "}" }}
{{- end }}
"""
# Indented JSON is written out to this depth, and on one line below it.
_DEPTHS = range(3, 9)
_CONDITIONS = {
    "previous": "$previous",
    "place": "$place",
    "has_tools": "$.Tools",
    "has_system": "$system",
    "first": "$first",
}


def go_template(learned: TurnFormat, system_prompt: str) -> str:
    """Return the Go template that renders prompts as `learned`. `system_prompt` stands in where a request has none."""

    def before(part: str, previous: str | None = None) -> str:
        seams = [seam for seam in learned.texts if seam.next == part and previous in (None, seam.previous)]
        return _choice({seam: _seam_text(learned, seam) for seam in seams}, list(_CONDITIONS))

    turns = [
        f'if eq .Role "{role}" }}}}{before(role)}{{{{ template "{style}" $content }}}}'
        for role, style in learned.styles.items()
    ]
    body = _fill(
        _TURNS,
        system=go_string(system_prompt),
        reasoning=_DROP_REASONING if learned.drops_earlier_reasoning else "",
        turn="{{- " + "\n    {{- else ".join(turns) + "{{ end }}",
        call='{{- "" }}' + before("call"),
        greeting=before("assistant", "start"),
        end=before("end"),
    )
    return _TEXT_STYLES + (_tool_definitions(learned) if learned.has_tools else "") + body


def go_string(text: str) -> str:
    """Return the text as a Go string.

    A Modelfile drops unprintable characters and ends at three quotes, so both are escaped.
    """
    escapes = {'"': '\\"', "\\": "\\\\", "\n": "\\n"}
    return '"' + "".join(escapes.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'


def _text(text: str) -> str:
    return f"{{{{ {go_string(text)} }}}}" if text else ""


def _seam_text(learned: TurnFormat, seam: Seam) -> str:
    """Return the template code for the text at one seam, with the request's values in place of their marks."""
    style = learned.system_style_with_tools if seam.has_tools else learned.styles["system"]
    separator = "{{ if $index }}" + _text(learned.tool_separator) + "{{ end }}"
    slots = {
        SYSTEM: f'{{{{ template "{style}" $system }}}}',
        TOOLS: "{{ range $index, $tool := $.Tools }}" + separator + '{{ template "tool" $tool }}{{ end }}',
        ARGUMENTS: '{{ template "object" $arguments }}',
        CALL_ID: "{{ $id }}",
    }
    return "".join(slots.get(piece) or _text(piece) for piece in re.split(f"({'|'.join(slots)})", learned.texts[seam]))


def _fill(template: str, **values: str) -> str:
    return re.sub(r"<(\w+)>", lambda match: values[match.group(1)], template)


def _choice(texts: dict[Seam, str], fields: list[str]) -> str:
    """Return template code that picks a seam's text, branching only on the `fields` that matter.

    A seam that was never seen gets the text of the most ordinary one.
    """
    if len(set(texts.values())) <= 1:
        return next(iter(texts.values()), "")
    groups: defaultdict[str | bool, dict[Seam, str]] = defaultdict(dict)
    for seam, text in texts.items():
        groups[getattr(seam, fields[0])][seam] = text
    (_, usual), *others = ((value, _choice(group, fields[1:])) for value, group in groups.items())
    variable, branches = _CONDITIONS[fields[0]], []
    for value, text in others:
        test = f'eq {variable} "{value}"' if isinstance(value, str) else variable if value else f"not {variable}"
        branches += [f"if {test} }}}}{text}"] if text != usual else []
    return "{{ " + "\n      {{- else ".join([*branches, f"}}}}{usual}{{{{ end }}}}"]) if branches else usual


def _tool_definitions(learned: TurnFormat) -> str:
    """Return the sub-templates that write tools and arguments as JSON, spaced as the chat template does."""

    def spacing(depth: int, indent: int | None) -> dict[str, str]:
        if not indent:
            return {"open": "", "comma": ", ", "close": ""}
        outer, inner = ("\n" + " " * indent * level for level in (depth, depth + 1))
        return {"open": inner, "comma": "," + inner, "close": outer}

    def json_at(depth: int, indent: int | None) -> str:
        spaces = spacing(depth, indent)
        return _fill(
            _JSON,
            depth=str(depth) if indent else "",
            inner=str(depth + 1) if indent and depth + 1 in _DEPTHS else "",
            opening=go_string(spaces["open"]),
            separator=go_string(spaces["comma"]),
            **{name: _text(text) for name, text in spaces.items()},
        )

    indent = learned.tool_indent
    spaces = {f"{name}{depth}": _text(text) for depth in range(3) for name, text in spacing(depth, indent).items()}
    # Ollama looks in a reply for the first text under `if .ToolCalls`, and reads the calls that follow it.
    opening = learned.call_opening.partition("{")[0].strip()
    return (
        json_at(0, None)
        + "".join(json_at(depth, indent) for depth in _DEPTHS if indent)
        + _fill(_TOOL, properties=str(_DEPTHS[0]) if indent else "", **spaces)
        + f"{{{{- if and false .ToolCalls }}}}{opening}{{{{ end }}}}\n"
    )
