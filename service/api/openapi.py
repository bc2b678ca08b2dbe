"""Generates the OpenAPI document from the route table and its type annotations."""

import inspect
from collections.abc import Sequence
from typing import Any, get_args, get_origin

import msgspec
from msgspec.structs import fields

from ..wire.responses import Items, Problem
from .component_names import rename_references, to_component_name
from .responses import POSITION_HEADER, PROBLEM_MEDIA_TYPE
from .routing import Route

Json = dict[str, Any]

_POSITION_SCHEMA = {
    "type": "integer",
    "description": "The log position that the response reflects.",
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A retry with the same key within 24 hours gets the original response.",
    "schema": {"type": "string", "pattern": "^[ -~]{1,255}$"},
}


class _SchemaCollector:
    """Returns placeholder schemas and resolves them together, so that they share components."""

    def __init__(self) -> None:
        self._placeholders: list[tuple[Any, Json]] = []

    def add_placeholder(self, annotation: Any) -> Json:
        self._placeholders.append((annotation, {}))
        return self._placeholders[-1][1]

    def resolve_placeholders(self) -> Json:
        """Fill each placeholder in place, and return the component schemas by name."""
        schemas, components = msgspec.json.schema_components(
            [annotation for annotation, _ in self._placeholders],
            ref_template="#/components/schemas/{name}",
            # A field typed `object` may hold anything.
            schema_hook=lambda _: {"description": "Any value."},
        )
        for (_, placeholder), schema in zip(self._placeholders, schemas, strict=True):
            placeholder.update(rename_references(schema))
        return {to_component_name(name): rename_references(s) for name, s in components.items()}


def build_document(routes: Sequence[Route], version: str) -> Json:
    schemas = _SchemaCollector()
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _build_operation(route, schemas)
    problem = _build_response(
        "An error.", PROBLEM_MEDIA_TYPE, _add_position_schema([schemas.add_placeholder(Problem)])
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Clew", "version": version},
        "paths": paths,
        "components": {
            "schemas": schemas.resolve_placeholders(),
            "responses": {"Problem": problem},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_operation(route: Route, schemas: _SchemaCollector) -> Json:
    parameters = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": schemas.add_placeholder(annotation),
        }
        for name, annotation in route.parameters.items()
    ] + [
        {
            "name": field.name,
            "in": "query",
            "schema": schemas.add_placeholder(_strip_optional(field.type)),
        }
        for field in fields(route.query)
    ]
    roles = f"Roles: {', '.join(route.roles)}." if route.roles else "Needs no token."
    schema = (
        {}
        if route.response_type is None
        else _add_position_schema(_build_response_schemas(route, schemas))
    )
    operation = {
        "operationId": route.operation_id,
        "summary": inspect.getdoc(route.handler),
        "description": roles,
        "security": [{"token": []}] if route.roles else [],
        "parameters": parameters if route.method == "GET" else [*parameters, _IDEMPOTENCY_KEY],
        "responses": {
            "200": _build_response("Success.", route.produces or "application/json", schema),
            "default": {"$ref": "#/components/responses/Problem"},
        },
    }
    if "format" in route.query.__struct_fields__:
        operation["responses"]["200"]["content"]["text/csv"] = {"schema": {}}
    if route.body is bytes:
        content = {"application/yaml": {"schema": {"type": "object"}}}
        operation["requestBody"] = {"required": True, "content": content}
    elif route.body:
        body = route.body | list[route.body] if route.accepts_array else route.body
        content = {"application/json": {"schema": schemas.add_placeholder(body)}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _build_response_schemas(route: Route, schemas: _SchemaCollector) -> list[Json]:
    if not route.accepts_array:
        return [schemas.add_placeholder(route.response_type)]
    list_types = (
        [route.response_type]
        if get_origin(route.response_type) is list
        else get_args(route.response_type)
    )
    item_types = [get_args(list_type)[0] for list_type in list_types]
    return [
        schemas.add_placeholder(annotation)
        for item_type in item_types
        for annotation in (item_type, Items[item_type])
    ]


def _strip_optional(annotation: Any) -> Any:
    choices = get_args(annotation)
    return choices[0] if type(None) in choices else annotation


def _add_position_schema(alternatives: list[Json]) -> Json:
    position = {
        "type": "object",
        "properties": {"position": _POSITION_SCHEMA},
        "required": ["position"],
    }
    body_schema = alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}
    return {"allOf": [body_schema, position]}


def _build_response(description: str, media_type: str, schema: Json) -> Json:
    return {
        "description": description,
        "headers": {POSITION_HEADER: {"schema": _POSITION_SCHEMA}},
        "content": {media_type: {"schema": schema}},
    }
