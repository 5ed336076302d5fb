"""Run a chat template within limits on time and size.

A template is a program that comes with a model. Jinja's sandbox keeps it from the system, but not from looping or
from filling the memory. So every loop and macro is made to look at the clock, every value that is kept or written is
measured, and an operation that can build much from little is refused before it runs.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial, wraps
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.visitor import NodeTransformer

from shardtune.errors import UserError

MAX_SECONDS = 5
# A template may build this many characters, and this many times what it is given.
_FREE_CHARACTERS, _GROWTH = 2**20, 16
_STEPS_BETWEEN_CLOCKS = 256
_LARGEST_NUMBER_BITS = 4096
# Methods and filters whose whole-number arguments say how much to build.
_PADDERS = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson", "to_bytes"}
_BUILDERS = {*_PADDERS, "replace", "join", "format", "format_map", "wordwrap", "translate"}
_CONTAINERS = (list, tuple, dict)


def _size(value: Any, most: float = float("inf")) -> int:
    """Return about how long the value is when printed. Counting stops beyond `most`: lists may share their items."""
    size, pending = 0, [value]
    while pending and size <= most:
        item = pending.pop()
        if isinstance(item, _CONTAINERS):
            size += 4 * len(item)
            pending += [*item, *item.values()] if isinstance(item, dict) else item
        elif isinstance(item, str | bytes):
            size += len(item)
    return size


def _formatted_size(pattern: Any, arguments: list[Any]) -> int:
    """Return a bound for `%` and `format`, whose widths may stand in the pattern or among the arguments."""
    if not isinstance(pattern, str | bytes):
        return 0
    fields = re.findall(r"%[-+ #0]*(?:\([^)]*\))?[-+ #\d.*]*|\{[^{}]*[{}]", str(pattern))
    widths = [int(width[:18]) for field in fields for width in re.findall(r"\d+", field)]
    if any("*" in field or field.endswith("{") for field in fields):
        widths += [int(width[:18]) * len(fields) for width in re.findall(r"\d+", str(arguments))]
    return len(fields) * _size(arguments) + sum(widths)


def _built_size(name: str, subject: Any, arguments: list[Any]) -> int:
    """Return a bound for what the method or filter of this name adds to `subject`."""
    if name in _PADDERS:
        width = max((abs(one) if isinstance(one, int) else _size(one) for one in arguments), default=0)
        places = {"tojson": _size(subject), "indent": str(subject).count("\n"), "expandtabs": str(subject).count("\t")}
        return width * (1 + places.get(name, 0))
    if name in ("format", "format_map"):
        return _formatted_size(subject, arguments)
    if name == "join":
        lengths = [len(one) for one in (subject, *arguments) if isinstance(one, Sized)]
        return lengths[0] * lengths[1] if len(lengths) > 1 else 0
    if name == "replace" and len(arguments) > 1:
        return str(subject).count(str(arguments[0])) * _size(arguments[1])
    return _size(subject) * _size(arguments)


class _Instrument(NodeTransformer):
    """Adds calls of the filters `_step` and `_measured`, and changes nothing that a template writes."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            node.body.insert(0, nodes.ExprStmt(_filter("_step", nodes.Const(None))))
        if isinstance(node, nodes.For) and node.test:
            node.test = _filter("_step", node.test)
        if isinstance(node, nodes.Assign):
            node.node = _filter("_measured", node.node)
        if isinstance(node, nodes.Call):
            node.args = [_filter("_measured", argument) for argument in node.args]
        if isinstance(node, nodes.Keyword):
            node.value = _filter("_measured", node.value)
        if isinstance(node, nodes.With):
            node.values = [_filter("_measured", value) for value in node.values]
        if isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load":
            return _filter("_measured_whole", node)
        return node


def _filter(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None)


class LimitedTemplate:
    """Renders what `apply_chat_template` does, or raises UserError. For one thread at a time."""

    def __init__(self, text: str) -> None:
        # The sandbox, filters and tags that apply_chat_template uses, without its cost for each call.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self._begin({})
        environment = _compile_jinja_template("").environment.overlay(optimized=False, finalize=self._written)
        environment.intercepted_binops = frozenset(["*", "**", "%"])
        environment.binop_table = {
            symbol: partial(self._operate, symbol, operation) for symbol, operation in environment.binop_table.items()
        }
        environment.filters = {
            name: self._guarded(name, function) if name in _BUILDERS else function
            for name, function in environment.filters.items()
        }
        # A filter that takes the context is never run while the template is compiled.
        environment.filters["_step"] = pass_context(lambda _, value: self._step(value))
        environment.filters |= {"_measured": self._measured, "_measured_whole": self._measured_whole}
        environment.globals = {name: value for name, value in environment.globals.items() if name != "lipsum"}
        environment.call, environment.concat = self._call, self._concat
        self._sandboxed_call = partial(type(environment).call, environment)
        tree = _Instrument().visit(environment.parse(text)).set_environment(environment)
        self._template = environment.from_string(tree.set_lineno(1))
        self._globals = dict(self._template.globals)

    def render(self, variables: dict[str, Any]) -> str:
        self._begin(variables)
        template, environment = self._template, self._template.environment
        # Template.render would spend as long on merging its globals as a short template does on rendering.
        context = environment.context_class(environment, self._globals | variables, template.name, template.blocks)
        return self._concat(template.root_render_func(context))

    def _begin(self, variables: dict[str, Any]) -> None:
        self._variables, self._room = variables, _FREE_CHARACTERS
        self._steps, self._characters = 0, 0
        self._deadline: float | None = None

    def _check_size(self, size: int) -> None:
        """Raise if a value of this size is too large. The allowance for the input is measured only when needed."""
        if size > self._room == _FREE_CHARACTERS:
            self._room += _GROWTH * _size(self._variables)
        if size > self._room:
            raise UserError(
                f"chat_template: the template builds over {self._room:,} characters, far more than the conversation "
                "holds. Give another with --chat_template."
            )

    def _step(self, value: Any) -> Any:
        """Count one turn of a loop or one call, raise if time is up, and return `value`."""
        self._steps += 1
        if not self._steps % _STEPS_BETWEEN_CLOCKS:
            # The thread's own time, so that a busy machine does not fail a sound template.
            now = time.thread_time()
            self._deadline = self._deadline or now + MAX_SECONDS
            if now > self._deadline:
                raise UserError(
                    f"chat_template: the template runs for over {MAX_SECONDS} seconds on one conversation. "
                    "Give another with --chat_template."
                )
        return value

    def _measured(self, value: Any) -> Any:
        if isinstance(value, str | bytes | list | tuple) and len(value) > _FREE_CHARACTERS:
            self._check_size(len(value))
        elif isinstance(value, int):
            self._check_bits(value.bit_length())
        return value

    def _measured_whole(self, value: Any) -> Any:
        if _size(value, _FREE_CHARACTERS) > _FREE_CHARACTERS:
            self._check_size(_FREE_CHARACTERS + 1)
            self._check_size(_size(value, self._room))
        return value

    def _check_bits(self, bits: int) -> None:
        if bits > _LARGEST_NUMBER_BITS:
            raise UserError("chat_template: the template builds a huge number. Give another with --chat_template.")

    def _written(self, value: Any) -> str:
        text = value if isinstance(value, str) else str(value)
        self._characters += len(text)
        if self._characters > _FREE_CHARACTERS:
            self._check_size(self._characters)
        return text

    def _concat(self, pieces: Iterable[str]) -> str:
        pieces = list(pieces)
        self._check_size(sum(map(len, pieces)))
        return "".join(pieces)

    def _operate(self, symbol: str, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        """Apply `*`, `**` or `%`, unless its result would be too large."""
        if isinstance(left, int) and isinstance(right, int):
            self._check_bits((left.bit_length() - 1) * right if symbol == "**" else left.bit_length())
        elif symbol == "%":
            self._check_size(_formatted_size(left, [right]))
        elif isinstance(left, int) or isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            self._check_size(count * _size(repeated))
        return operation(left, right)

    def _call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := getattr(function, "__name__", None)) in _BUILDERS:
            args = _listed(args)
            # The sandbox wraps str.format.
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            arguments = [*args, *(value for key, value in kwargs.items() if not key.startswith("_"))]
            self._check_size(_built_size(str(name), subject, arguments))
        return self._sandboxed_call(context, function, *args, **kwargs)

    def _guarded(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the filter `function` with a check of how much it would build."""
        # Some filters are first handed the environment or the context.
        first = int(hasattr(function, "jinja_pass_arg"))

        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            args = _listed(args)
            if arguments := [*args[first + 1 :], *kwargs.values()]:
                self._check_size(_built_size(name, args[first], arguments))
            return function(*args, **kwargs)

        return guarded


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(list(one) if isinstance(one, Iterator) else one for one in arguments)
