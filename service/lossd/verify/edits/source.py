"""An edit as it reads in the function's source: the line before, and the line after."""

import ast
import copy
import inspect
import linecache
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

from lossd.verify.edits.steps import Edit, Key, Step, Value
from lossd.verify.edits.tracing import Trace

_PACKAGE = f"{PurePath(__file__).parents[2]}/"
_SIZES = ("shape", "ndim", "size", "numel", "dim")


class Shown(NamedTuple):
    words: str
    location: str  # file:line
    before: str
    after: str
    within: str  # the call at that location, if the lines are from inside its textbook form
    elsewhere: list[str]  # the other locations with the same change


class _Line(NamedTuple):
    """A private copy of a statement, and the parts of it that are the step and its operands."""

    statement: ast.AST
    step: ast.expr
    operands: dict[Key, ast.expr]


def show(trace: Trace[Any], edit: Edit) -> Shown:
    step, statements = edit.steps[0], dict[object, Any]()
    line = _line(trace, step, statements)
    if edit.operand is not None and edit.operand not in line.operands and not isinstance(line.step, ast.Call):
        line = _made_up_line(trace, step)
    old, new = _rewritten(trace, edit, step, line)
    operands = {f"_{key}": node for key, node in (_made_up_line(trace, step).operands | line.operands).items()}
    if (origin := edit.borrows.get(step.index)) and not edit.moved_into:
        operands["borrowed"] = _expression(trace, step, Value(origin))
    words = edit.words.format_map(
        {key: ast.unparse(node) for key, node in (operands | {"old": old, "new": new}).items()}
    )
    changes, elsewhere = {old: new}, []
    for other in {each.place: each for each in edit.steps if each.place != step.place}.values():
        if (beside := _line(trace, other, statements)).statement is line.statement:
            changes.update([_rewritten(trace, edit, other, beside)])
        else:
            elsewhere.append(_location(other))
    before, after = ast.unparse(line.statement), ast.unparse(_replaced(line.statement, changes))
    outer = next(reversed([*step.ancestors()]), None)
    if outer and step.place.code.co_filename.startswith(_PACKAGE) and not _speaks_for_itself(step, outer):
        calls = [_location([each, *each.ancestors()][-1]) for each in edit.steps]
        elsewhere = [each for each in calls if each != _location(outer)]
        within = ast.unparse(_line(trace, outer).step)
        return Shown(words, _location(outer), before, after, within, list(dict.fromkeys(elsewhere)))
    return Shown(words, _location(step), before, after, "", list(dict.fromkeys(elsewhere)))


def first_use(trace: Trace[Any], argument: str) -> tuple[str, str] | None:
    """The location and the text of the first line outside lossd that computes with an argument."""
    origins = {trace.arguments[argument].origin} - {None}
    for step in trace.steps:
        if any(value.origin in origins for value in step.operands.values()):
            if not step.place.code.co_filename.startswith(_PACKAGE):
                return _location(step), ast.unparse(_line(trace, step).statement)
            origins |= {value.origin for value in step.results if value.origin}
    return None


def _speaks_for_itself(step: Step, outer: Step) -> bool:
    """A line inside a torch function, or one whose arguments are mere letters, means little without its call."""
    code = step.place.code
    has_names = any(len(name) > 1 for name in code.co_varnames[: code.co_argcount])
    return outer.place.code.co_filename.startswith(_PACKAGE) and step.parent is outer and has_names


def _location(step: Step) -> str:
    return f"{PurePath(step.place.code.co_filename).name}:{step.place.line}"


def _rewritten(trace: Trace[Any], edit: Edit, step: Step, line: _Line) -> tuple[ast.expr, ast.expr]:
    """The part of the line that changes, and what it becomes."""
    operands = _made_up_line(trace, step).operands | line.operands
    if edit.swapped:
        one, other = (operands[key] for key in edit.swapped)
        return line.step, _replaced(line.step, {one: other, other: one})
    if edit.moved_into:
        return line.step, _reordered(trace, edit, step, line.step, operands)
    if edit.renamed and isinstance(line.step, ast.Call):
        callee = line.step.func
        renamed = ast.Attribute(callee.value, edit.renamed) if isinstance(callee, ast.Attribute) else None
        return line.step, ast.Call(renamed or ast.Name(edit.renamed), line.step.args, line.step.keywords)
    template = ast.parse(edit.template or f"{edit.renamed}(_0)", mode="eval").body
    old = line.step if edit.operand is None else operands.get(edit.operand, ast.Constant(None))
    meanings = {"_": old} | {f"_{key}": node for key, node in operands.items()}
    if origin := edit.borrows.get(step.index):
        meanings["_borrowed"] = _expression(trace, step, Value(origin))
    names = [node for node in ast.walk(template) if isinstance(node, ast.Name) and node.id in meanings]
    new = _replaced(template, {name: meanings[name.id] for name in names})
    if edit.operand is not None and edit.operand not in line.operands and isinstance(line.step, ast.Call):
        keywords = [*line.step.keywords, ast.keyword(str(edit.operand), new)]
        return line.step, ast.Call(line.step.func, line.step.args, keywords)
    return old, new


def _reordered(trace: Trace[Any], edit: Edit, step: Step, node: ast.expr, operands: dict[Key, ast.expr]) -> Any:
    def source_line(key: Key) -> _Line:
        inner = trace.source_of(step.operands[key]) or step
        line = _line(trace, inner)
        return line if line.operands.keys() >= set(edit.moved_into) else _made_up_line(trace, inner)

    if edit.operand is None:
        lines, into = [source_line(0), source_line(1)], edit.moved_into[0]
        inside = _replaced(node, {operands[key]: lines[key].operands[into] for key in (0, 1)})
        return _replaced(lines[0].step, {lines[0].operands[into]: inside})
    outside = source_line(edit.operand)
    cores = [outside.operands[into] for into in edit.moved_into]
    return _replaced(outside.step, {core: _replaced(node, {operands[edit.operand]: core}) for core in cores})


def _replaced(tree: Any, changes: Mapping[Any, ast.expr]) -> Any:
    return copy.deepcopy(tree, {id(old): new for old, new in changes.items()})


def _expression(trace: Trace[Any], step: Step, value: Value) -> ast.expr:
    """How a value can be written at a step: as its variable, or else as the expression that made it."""
    if value.origin is None:
        return ast.Constant(value.constant) if value.shape is None else ast.Name("tensor")
    for name, known in (*step.variables.items(), *trace.arguments.items()):
        if known.origin == value.origin:
            return ast.Name(name)
    source = trace.recorded[value.origin.step]
    line = _source_line(source, {})
    return line.step if line else ast.Call(ast.Name(source.name), [ast.Constant(...)], [])


def _line(trace: Trace[Any], step: Step, statements: dict[object, Any] | None = None) -> _Line:
    """Steps of one statement share the copy of it that `statements` keeps."""
    return _source_line(step, {} if statements is None else statements) or _made_up_line(trace, step)


def _made_up_line(trace: Trace[Any], step: Step) -> _Line:
    """For code without source, as typed at a prompt."""
    operands = {key: _expression(trace, step, value) for key, value in step.operands.items()}
    positional = [node for key, node in operands.items() if isinstance(key, int)]
    keywords = [ast.keyword(key, node) for key, node in operands.items() if isinstance(key, str)]
    call = ast.Call(ast.Name(step.name), positional, keywords)
    return _Line(call, call, operands)


def _source_line(step: Step, statements: dict[object, Any]) -> _Line | None:
    code = step.place.code
    tree = _parsed("".join(linecache.getlines(code.co_filename)))
    _, end_line, column, end_column = next(islice(code.co_positions(), step.place.instruction // 2, None))

    def find(root: ast.AST) -> ast.AST | None:
        # The start of a method call that spans lines is given as that of the method's name, so the end decides.
        ending = [
            node
            for node in ast.walk(root)
            if isinstance(node, ast.expr | ast.AugAssign) and (node.end_lineno, node.end_col_offset) == end
        ]
        exact = [node for node in ending if node.col_offset == column]
        return next(reversed(exact or [node for node in ending if isinstance(node, ast.Call)]), None)

    end = (end_line, end_column)
    spanning = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and _spans(node, end_line or 0)]
    statement = next((each for each in reversed(spanning) if find(each)), None)
    if statement is None:
        return None
    original = find(statement) if hasattr(statement, "body") else statement
    shown: Any = statements.setdefault(original, copy.deepcopy(original))
    node: Any = find(shown)
    if isinstance(node, ast.AugAssign):
        node = ast.BinOp(copy.copy(node.target), node.op, node.value)
        shown = ast.Assign([shown.target], node, lineno=0)
    shown = shown.value if isinstance(shown, ast.Return) else shown
    return _Line(shown, node, dict(_operands(step, node)))


def _spans(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


@lru_cache(maxsize=32)
def _parsed(text: str) -> ast.AST:
    try:
        return ast.parse(text)
    except SyntaxError:  # a notebook's cell may hold magics
        return ast.parse("")


def _operands(step: Step, node: ast.expr) -> Iterator[tuple[Key, ast.expr]]:
    match node:
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            # Python hands `2 * x` to torch as `x * 2`.
            reflected = step.operands[0].shape is not None and step.operands.get(1, Value()).shape is None
            reflected = reflected and not _is_tensor(step, left) and _is_tensor(step, right)
            yield from enumerate((right, left) if reflected else (left, right))
        case ast.UnaryOp(_, operand) | ast.Attribute(operand) | ast.Subscript(operand):
            yield 0, operand
        case ast.Call(callee, arguments, keywords):
            receiver = [callee.value] if isinstance(callee, ast.Attribute) and _is_method(step) else []
            names: list[str] = []
            with suppress(ValueError, TypeError):  # written in C
                names = list(inspect.signature(step.function).parameters)
            for position, argument in enumerate([*receiver, *arguments]):
                yield (position if position in step.operands or position >= len(names) else names[position]), argument
            yield from ((each.arg, each.value) for each in keywords if each.arg)


def _is_method(step: Step) -> bool:
    return getattr(step.function, "__qualname__", "").startswith("Tensor")


def _is_tensor(step: Step, node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return step.variables.get(node.id, Value()).shape is not None
    measures = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "len"
    if measures or (isinstance(node, ast.Attribute) and node.attr in _SIZES):
        return False
    return any(_is_tensor(step, child) for child in ast.iter_child_nodes(node))
