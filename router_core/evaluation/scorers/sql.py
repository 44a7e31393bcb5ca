"""Score SQL by its syntax tree. No statement is ever run."""

import logging
import re
from collections import Counter
from typing import Any

import sqlglot
from sqlglot import exp

from router_core.data.sample import Sample
from router_core.evaluation.replies import code_of, nesting, unfenced
from router_core.evaluation.scorers.exact import exact_match

logging.getLogger("sqlglot").setLevel(logging.CRITICAL)  # it warns of each statement that it cannot read

_DIALECTS = ("sqlite", "postgres", "mysql", "tsql", "bigquery")
_MAX_LENGTH, _MAX_NESTING = 50_000, 20
_COMMENT = re.compile(r"--[^\n]*+|/\*.{0,1000}?\*/", re.DOTALL)
_JOIN = re.compile(r"\bjoin\b", re.IGNORECASE)
_NOT_PROSE = re.compile(
    r"\b(?:SELECT\b.*\bFROM|INSERT INTO|DELETE FROM|UPDATE\b.*\bSET|(?:CREATE|ALTER|DROP) [A-Z]+)\b"
    r"|(?i:select \*|\w\(|\w_\w|\b(?:where|set)\b.*[=<>]|\b(?:order|group) by\b|\bvalues ?\(|;$)",
    re.DOTALL,
)
_NAMES_TABLE = re.compile(r"^SELECT\b|(?i:\b(?:from|into|set|table|view|index|database|schema)\b)")
_STATEMENTS = (exp.Query, exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.Create, exp.Alter, exp.Drop)
_MIRRORED = {"gt": "lt", "gte": "lte"}


def sql_match(sample: Sample, answer: str) -> float:
    """1 if the statements agree. A gold answer that is no SQL must be matched exactly."""
    gold = unfenced(sample.answer)
    if (dialect := _dialect(gold)) is None:
        return exact_match(sample, answer)
    code = gold if unfenced(answer) == gold else code_of(answer)
    return float(_is_comparable(gold, code) and _read(code, dialect) == _read(gold, dialect))


def is_statement(sample: Sample) -> bool:
    """Whether the gold answer parses, and is not written as a sentence."""
    gold = unfenced(sample.answer)
    is_sentence = gold[:4].istitle() and not _NOT_PROSE.search(gold[:1000])
    return not is_sentence and bool(_NAMES_TABLE.search(gold)) and _dialect(gold) is not None


def is_sql(sample: Sample) -> bool:
    """Unlike "select the file from the menu", which also parses."""
    return bool(_NOT_PROSE.search(unfenced(sample.answer)[:1000])) and is_statement(sample)


def _dialect(gold: str) -> str | None:
    if len(gold) > _MAX_LENGTH or nesting(gold) > _MAX_NESTING:
        return None
    return next((dialect for dialect in _DIALECTS if _read(gold, dialect)), None)


def _is_comparable(gold: str, code: str) -> bool:
    """The parser's time can double with each join or bracket, and a right answer needs no more of them."""
    if len(code) > 5 * len(gold) + 2000:
        return False
    gold, code = _COMMENT.sub("", gold), _COMMENT.sub("", code)
    return len(_JOIN.findall(code)) <= len(_JOIN.findall(gold)) and nesting(code) <= nesting(gold) + 4


def _read(text: str, dialect: str) -> list[str] | None:
    try:
        trees = [
            tree for tree in sqlglot.parse(text, dialect) if tree and not isinstance(tree, exp.Semicolon)
        ]
        if all(isinstance(tree, _STATEMENTS) for tree in trees):
            return [_spelling(_without_aliases(tree), text) for tree in trees]
    except Exception:  # on malformed text, the parser also raises errors that are not its own
        pass
    return None


def _without_aliases(tree: Any) -> Any:
    """Call each table by its name, unless it is used twice. With one table, columns need no prefix."""
    tables = list(tree.find_all(exp.Table))
    uses = Counter(name for table in tables for name in {table.name.lower(), table.alias.lower()})
    names = {}
    for table in tables:
        name, alias = table.name.lower(), table.alias.lower()
        if name and alias and uses[name] == uses[alias] == 1 and not table.alias_column_names:
            names[alias] = name
            table.set("alias", None)
    for column in list(tree.find_all(exp.Column)):
        name = names.get(column.table.lower(), column.table.lower())
        is_implied = not name or [name] == [table.name.lower() for table in tables]
        column.set("table", None if is_implied else exp.to_identifier(name))
    return tree


def _spelling(node: Any, text: str) -> str:
    """One spelling for all ways to write a node of the statement `text`."""
    if isinstance(node, list):
        return f"[{','.join(_spelling(item, text) for item in node)}]"
    if not isinstance(node, exp.Expression):
        return repr(node)
    if isinstance(node, exp.Paren):
        return _spelling(node.this, text)
    if _is_quoted_value(node, text):
        return _spelling(exp.Literal.string(node.name), text)
    if isinstance(node, exp.Identifier | exp.Var):
        return f"name({node.name.lower()!r})"
    if isinstance(node, exp.And | exp.Or | exp.EQ | exp.NEQ):
        sides = node.flatten() if isinstance(node, exp.Connector) else (node.this, node.expression)
        return f"{node.key}({','.join(sorted(_spelling(side, text) for side in sides))})"
    key, parts = node.key, dict(node.args)
    if key in _MIRRORED:
        key, parts = _MIRRORED[key], {"this": node.expression, "expression": node.this}
    if isinstance(node, exp.Join) and node.kind in ("INNER", "OUTER"):
        del parts["kind"]
    for name, part in parts.items():
        # A string in `this` is a literal's text. Others are keywords.
        if isinstance(part, str) and (name != "this" or isinstance(node, exp.Anonymous)):
            parts[name] = part.lower()
    given = (name for name in sorted(parts) if parts[name] not in (None, False, []))
    return f"{key}({','.join(f'{name}={_spelling(parts[name], text)}' for name in given)})"


def _is_quoted_value(node: Any, text: str) -> bool:
    """SQLite and MySQL read the "Bergen" of town = "Bergen" as a string, so its case counts."""
    if not isinstance(node, exp.Column) or node.table or "start" not in node.this.meta:
        return False
    is_value = isinstance(node.parent, exp.Predicate | exp.Tuple) and node.arg_key != "this"
    return is_value and text[node.this.meta["start"]] == '"'
