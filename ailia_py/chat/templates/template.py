"""Chat templates, run in Jinja's sandbox within a budget: they come from downloaded files."""

import functools
import json
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ailia_py.chat.templates.budget import Budget, OverBudgetError
from ailia_py.errors import BrokenFileError, InvalidInputError

__all__ = ["Template"]

MAX_TEMPLATE_LENGTH = 1 << 18
# No chat template needs these, and their cost cannot be told in advance.
_REMOVED_FILTERS = ("pprint", "striptags", "urlize", "wordwrap")
_REMOVED_METHODS = {"encode", "fromkeys", "maketrans", "striptags", "to_bytes", "translate"}


class Template:
    """A compiled template, with the helpers that transformers gives one."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_LENGTH:
            raise BrokenFileError(f"the chat template is over {MAX_TEMPLATE_LENGTH:,} characters")
        self._sandbox = _Sandbox()
        try:
            tree = _Metering().visit(self._sandbox.parse(source.removeprefix("\ufeff")))
            tree.set_environment(self._sandbox)
            read = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self.variables = frozenset(read - self._sandbox.globals.keys())
            self._template = self._sandbox.from_string(tree)
        except (
            jinja2.TemplateError,
            SyntaxError,
            ValueError,
            RecursionError,
            MemoryError,
        ) as error:
            raise BrokenFileError(
                f"the chat template does not compile ({error}); pass another with --chat-template"
            ) from None

    def render(self, /, **variables: Any) -> str:
        budget = self._sandbox.thread.budget = Budget(variables)
        try:
            text = self._template.render(variables)
            budget.allow(len(text))
            return text
        except (OverBudgetError, RecursionError, jinja2.exceptions.SecurityError) as error:
            raise BrokenFileError(f"the chat template was stopped: {error}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidInputError(f"the chat template refuses these messages: {error}") from None
        finally:
            del self._sandbox.thread.budget


class _Generation(Extension):
    """`{% generation %}` marks text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents change, so their printed size is unknown


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    pattern = pattern[:1000]
    if sys.platform == "win32":  # which writes %-d, a number with no padding, as %#d
        pattern = "%%".join(part.replace("%-", "%#") for part in pattern.split("%%"))
    return datetime.now().strftime(pattern)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[loopcontrols, _Generation],
        )
        self.thread = threading.local()
        del self.globals["lipsum"]
        self.globals.update(
            namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        self.filters["tojson"] = self._tojson
        self.filters = {
            name: self._metered("%" if name == "format" else name, function)
            for name, function in self.filters.items()
            if name not in _REMOVED_FILTERS
        }
        self.filters["_charge"] = lambda value: self.thread.budget.charge(value)
        self.filters["_print"] = self._print
        self.filters["_concat"] = self._concat
        self.tests = {name: self._metered("", test) for name, test in self.tests.items()}

    def _metered(self, name: str, function: Any) -> Callable[..., Any]:
        first = int(hasattr(function, "jinja_pass_arg"))  # Jinja puts its context in front

        @functools.wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            budget, subject, rest = self.thread.budget, args[first], args[first + 1 :]
            if name in ("join", "sum"):
                subject = list(subject)
            named = [kwargs[key] for key in sorted(kwargs, key=lambda k: k not in ("old", "d"))]
            budget.allow_call(name, subject, [*rest, *named])
            result = function(*args[:first], subject, *rest, **kwargs)
            if isinstance(result, GeneratorType):
                return self._stream(result)
            return budget.charge(result)

        return metered

    def _print(self, value: Any) -> str:
        text = str(value)
        self.thread.budget.tick()
        self.thread.budget.spend(len(text) + 1)
        return text

    def _concat(self, *values: Any) -> str:
        budget = self.thread.budget
        budget.allow(sum(map(budget.size, values)))
        return budget.charge("".join(map(str, values)))

    def _stream(self, items: Iterator[Any]) -> Iterator[Any]:
        budget, size = self.thread.budget, 0
        for item in items:
            size += budget.size(budget.charge(item)) + 1
            budget.allow(size)
            yield item

    def _tojson(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: int | str | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        self.thread.budget.allow(indent * 1000 if isinstance(indent, int) else 0)
        encoder = json.JSONEncoder(
            ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )
        if indent is None and separators is None:
            return encoder.encode(value)
        return "".join(self._stream(encoder.iterencode(value)))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _REMOVED_METHODS and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (format_ := super().wrap_str_format(value)) is None:
            return None

        def metered(*args: Any, **kwargs: Any) -> str:
            self.thread.budget.allow_call("format", value.__self__, [*args, *kwargs.values()])
            return format_(*args, **kwargs)

        return metered

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = self.thread.budget
        budget.allow_operator(operator, left, right)
        return budget.charge(self.binop_table[operator](left, right))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        budget, subject = self.thread.budget, getattr(function, "__self__", None)
        budget.tick()
        name = function.__name__ if isinstance(subject, str) else ""
        named = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        if name == "join" and args:
            args = (list(args[0]),)
            budget.allow_call(name, args[0], [subject])
        else:
            budget.allow_call(name, subject, [*args, *named])
        result = super().call(context, function, *args, **kwargs)
        if name and isinstance(result, list | tuple):  # the pieces of a split are new text
            budget.spend(budget.size(subject))
        return result if isinstance(result, range) else budget.charge(result)


def _through(name: str, node: nodes.Node, *arguments: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


class _Metering(NodeTransformer):
    """Routes through the budget what the sandbox has no hook for: loops, literals, `~`, output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Output):
            node.nodes = [_through("_print", child) for child in node.nodes]
        elif isinstance(node, nodes.For):
            _leave_finished_scan(node)
            node.body.insert(0, nodes.ExprStmt(_through("_charge", nodes.Const(0, lineno=1))))
        elif isinstance(node, nodes.Concat):
            return _through("_concat", *node.nodes)
        elif isinstance(node, nodes.AssignBlock) and node.filter is None:
            node.filter = nodes.Filter(None, "_charge", [], [], None, None, lineno=node.lineno)
        elif (
            isinstance(node, nodes.List | nodes.Dict | nodes.Compare)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return _through("_charge", node)
        return node


def _leave_finished_scan(loop: nodes.For) -> None:
    """Add the `break` to a loop that does nothing more once a flag is set.

    Gemma 4's templates scan the whole history that way for every message, in quadratic time.
    """
    if len(loop.body) != 1 or not isinstance(branch := loop.body[0], nodes.If) or loop.else_:
        return
    flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
    if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
        return
    if not isinstance(loop.target, nodes.Name) or flag.node.name in ("loop", loop.target.name):
        return
    if not branch.body:
        branch.body = [nodes.Break(lineno=branch.lineno)]
    elif not branch.elif_ and not branch.else_:
        branch.else_ = [nodes.Break(lineno=branch.lineno)]
