"""Find JSON among other text, and check it against a schema."""

import difflib
import math
import re
from json import loads
from types import ModuleType
from typing import Any

from vfnb.scoring.graders.reader import ALTERNATIVE, NoAnswer, closing, unreadable
from vfnb.scoring.graders.thinking import without_thinking
from vfnb.support.importing import require
from vfnb.support.jsonable import jsonable
from vfnb.support.text import one_line

# Brackets that begin as JSON does, unlike those of `\frac{1}{2}`, `[0, 1)`, `x[0]` or a Markdown link.
_OPENER = re.compile(
    r"""\{\s*+(?:["'}]|\w++\s*+:)"""
    r"""|(?<![\w\]\\])\[(?:[\s,\d.eE+-]|true|false|null)*(?:["\[\]{]|\Z)"""
)
_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*"?|[\[\]{}]', re.DOTALL)
# `[1]`, `[2, 3]` and `[ ]` are citations and tick boxes, unless they stand apart or follow "is" or a colon.
_CITATION = re.compile(r"\[(?: |\d{1,3}(?>(?:, ?\d{1,3})*))\]")
_INTRODUCTION = re.compile(r"(?:[:=>`]|\b(?:is|are)) ?\**\Z")
_WORD = re.compile(r"\b(?!json)[A-Za-z]+")
# By the standard, `[]` fits {"required": ["age"]}, since that binds only objects.
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array"}
# The others are checked only where some further package is installed, so a score would depend on the machine.
_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")


def json(text: str | None) -> Any:
    """The last top-level JSON object or array outside thinking, parsed; None if there is none.

    It may be fenced or stand among prose, but a citation such as `[1]` is passed over. If it is malformed,
    cut short, repeats a key or is nested over 200 deep, the result is None: never a part of it, nor an earlier draft.
    `{}` and `[]` are answers, so test with `is None`.

    >>> json('Here it is: {"sizes": [1, 2]}. Anything else?')
    {'sizes': [1, 2]}
    """
    said = without_thinking(text) or ""
    span = _last_span(said)
    return next(iter(_parsed(said[slice(*span)])), None) if span else None


def offered(text: str | None) -> Any:
    """The value that a reply is or ends in. Raises NoAnswer if there is none, or it is one of several alternatives."""
    said = without_thinking(text) or ""
    if not said.startswith(("{", "[")) and (scalar := _parsed(said)):
        return scalar[0]
    start, end = _last_span(said) or (0, 0)
    values = _parsed(said[start:end])
    if not values:
        raise NoAnswer("the reply's last JSON is missing, malformed or repeats a key")
    neighbours = _WORD.findall(said[max(start - 40, 0) : start])[-1:] + _WORD.findall(said[end : end + 20])[:1]
    if any(map(ALTERNATIVE.fullmatch, neighbours)):
        raise NoAnswer("the reply's last JSON is one of several alternatives")
    return values[0]


def _last_span(text: str) -> tuple[int, int] | None:
    span, position = None, 0
    while opener := _OPENER.search(text, position):
        closer = closing(_TOKEN.finditer(text, opener.start()))
        if closer is None:
            return None
        position = closer.end()
        # After an array, `[1, 2]` may be a new draft of it.
        is_new_draft = span and text[span[0]] == "[" and "," in text[opener.start() : position]
        if is_new_draft or not _is_citation(text, opener.start(), position):
            span = opener.start(), position
    return span


def _is_citation(text: str, start: int, end: int) -> bool:
    before, after = text[max(start - 20, 0) : start].rpartition("\n")[2], text[end : end + 20].partition("\n")[0]
    stands_apart = not (before + after).strip(" .")
    return bool(_CITATION.fullmatch(text, start, end)) and not stands_apart and not _INTRODUCTION.search(before)


def _parsed(text: str) -> list[Any]:
    try:
        return [loads(text, parse_constant=_finite, parse_float=_finite, object_pairs_hook=_without_repeats)]
    except (ValueError, RecursionError):
        return []


def _finite(numeral: str) -> float:
    if not math.isfinite(value := float(numeral)):
        raise ValueError(f"{numeral} is not a finite number")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key has two values")
    return value


def library() -> ModuleType:
    return require("jsonschema", extra="schema", purpose="vf.graders.json_schema")


def reference_schemas(answer: object) -> list[dict[str, Any]]:
    plain = jsonable(answer)
    return [_checked(one) for one in (plain if isinstance(plain, list) and plain else [plain])]


def misfit(schemas: list[dict[str, Any]], value: object) -> str | None:
    """Why a value fits none of the schemas; None if it fits one."""
    from referencing import Registry

    jsonschema = library()
    formats = jsonschema.FormatChecker(_FORMATS)
    reasons = []
    for schema in schemas:
        # With no registry of its own, jsonschema would download whatever a `$ref` names.
        validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry(), format_checker=formats)
        error = next(validator.iter_errors(value), None)
        if error is None:
            return None
        reasons.append(one_line(f"at {error.json_path}, {error.message}", 160))
    return reasons[0]


def _checked(answer: object) -> dict[str, Any]:
    jsonschema = library()
    import referencing.jsonschema

    try:
        schema = loads(answer) if isinstance(answer, str) else answer
        if not isinstance(schema, dict):
            raise ValueError("not an object")
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
        root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
        _check_parts(root, referencing.Registry().resolver_with_root(root), list(kind.VALIDATORS))
        if not schema.keys() & kind.VALIDATORS.keys() - {"format"}:
            raise ValueError("it has no keyword such as 'type', so everything would fit")
    except (ValueError, jsonschema.SchemaError, referencing.exceptions.Unresolvable) as error:
        cause = getattr(error, "message", error)
        fix = (
            "Give a dict such as {'type': 'object'}, or a pydantic model's model_json_schema(). "
            "Any $ref must name a part of it, since other documents are never fetched"
        )
        raise unreadable(answer, f"is no JSON schema ({cause})", fix) from None
    implied = [name for keyword, name in _IMPLIED_TYPES.items() if keyword in schema]
    return {"type": sorted(set(implied))} | schema if implied else schema


def _check_parts(part: Any, resolver: Any, keywords: list[str]) -> None:
    """Raise ValueError for a misspelt keyword, which the standard ignores, and Unresolvable for a broken `$ref`."""
    if not isinstance(part.contents, dict):
        return
    for name in part.contents.keys() - keywords:
        if meant := difflib.get_close_matches(name, keywords, cutoff=0.85):
            raise ValueError(f"{name!r} would be ignored; did you mean {meant[0]!r}?")
    resolver.lookup(part.contents.get("$ref", "#"))
    for inner in part.subresources():
        _check_parts(inner, resolver.in_subresource(inner), keywords)
