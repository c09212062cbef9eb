"""JSON schemas as reference answers."""

import difflib
import json
from types import ModuleType
from typing import Any

from vfnb.scoring.answers.references import unreadable
from vfnb.support.importing import require
from vfnb.support.jsonable import jsonable
from vfnb.support.text import one_line

# By the standard, `[]` fits {"required": ["age"]}, since that binds only objects.
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array"}
# The others are checked only where some further package is installed, so a score would depend on the machine.
_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")


def library() -> ModuleType:
    return require("jsonschema", extra="schema", purpose="vf.graders.json_schema")


def reference_schemas(answer: object) -> list[dict[str, Any]]:
    is_list = isinstance(answer, list | tuple) or getattr(answer, "ndim", 0) == 1
    listed = list(answer) if is_list else []  # type: ignore[call-overload]
    return [_checked(one) for one in listed or [answer]]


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
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    try:
        schema = json.loads(answer) if isinstance(answer, str) else jsonable(answer)
        if not isinstance(schema, dict):
            raise ValueError("not an object")
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
        root = Resource.from_contents(schema, DRAFT202012)
        _check_parts(root, Registry().resolver_with_root(root), list(kind.VALIDATORS))
        if not schema.keys() & kind.VALIDATORS.keys() - {"format"}:
            raise ValueError("it has no keyword such as 'type', so everything would fit")
    except (ValueError, jsonschema.SchemaError) as error:
        cause = getattr(error, "message", error)
        fix = "Give a dict such as {'type': 'object'}, or a pydantic model's model_json_schema()"
        raise unreadable(answer, f"is no JSON schema ({cause})", fix) from None
    implied = [name for keyword, name in _IMPLIED_TYPES.items() if keyword in schema]
    return {"type": sorted(set(implied))} | schema if implied else schema


def _check_parts(part: Any, resolver: Any, keywords: list[str]) -> None:
    """The standard ignores a misspelt keyword, and finds a broken `$ref` only when a reply reaches it."""
    from referencing.exceptions import Unresolvable

    if not isinstance(part.contents, dict):
        return
    for name in part.contents.keys() - keywords:
        if meant := difflib.get_close_matches(name, keywords, cutoff=0.85):
            raise ValueError(f"{name!r} would be ignored; did you mean {meant[0]!r}?")
    try:
        resolver.lookup(part.contents.get("$ref", "#"))
    except Unresolvable:
        raise ValueError("a $ref names nothing in it, and other documents are never fetched") from None
    for inner in part.subresources():
        _check_parts(inner, resolver.in_subresource(inner), keywords)
