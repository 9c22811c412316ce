"""Twenty JSON schemas, all of whose instances are short."""

_WORD, _SMALL = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": 0, "maximum": 99}


def _object(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": required or list(properties),
        "additionalProperties": False,
    }


def _list(items, **more):
    return {"type": "array", "items": items, "minItems": 1, "maxItems": 3, **more}


SCHEMAS = [
    _object(name=_WORD, age=_SMALL),
    _object(mood={"enum": ["glad", "sad", "très bien"]}, sure={"type": "boolean"}),
    _object(["id"], id=_SMALL, note=_WORD, tags=_list({"enum": ["a", "b"]})),
    _object(when={"type": "string", "format": "date"}),
    _object(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    _object(host={"type": "string", "format": "ipv4"}, port={"type": "integer", "minimum": 1, "maximum": 65535}),
    _object(value={"anyOf": [_WORD, _SMALL, {"type": "null"}]}),
    _object(point=_object(x=_SMALL, y=_SMALL), label={"const": 'say "here"'}),
    _object(people=_list(_object(name=_WORD))),
    _object(step={"type": "integer", "multipleOf": 5, "minimum": -50, "maximum": 50}),
    _object(pair={"type": "array", "prefixItems": [_WORD, _SMALL], "items": False, "minItems": 2}),
    _object(start={"$ref": "#/$defs/at"}, end={"$ref": "#/$defs/at"}) | {"$defs": {"at": _object(line=_SMALL)}},
    _object(maybe={"type": ["string", "null"], "maxLength": 8}),
    _object(id={"type": "string", "format": "uuid"}),
    _object(both={"allOf": [{"type": "integer", "minimum": 10}, {"exclusiveMaximum": 20}]}),
    _object(**{"key with spaces": _SMALL, "ünï": {"type": "boolean"}}),
    _object(grid=_list(_list({"enum": [0, 1]}))),
    {"oneOf": [_object(kind={"const": "circle"}, radius=_SMALL), _object(kind={"const": "box"}, side=_SMALL)]},
    _list(_SMALL),
    {"type": "string", "minLength": 5, "maxLength": 20},
]

# By Pydantic, Zod, MCP servers and Go, each with something that the grammar or a template may not expect.
AS_LIBRARIES_WRITE_THEM = [
    {"oneOf": [{"type": "string", "maxLength": 3}, {"type": "string", "minLength": 2, "maxLength": 5}]},
    {"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}, "additionalProperties": {"type": "boolean"}},
    {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
    {"type": "string", "format": "uri-reference", "maxLength": 4},
    {"type": "string", "pattern": r"^(?!\.)[a-z]+$", "maxLength": 4},
    {"type": "integer", "format": "int32", "minimum": 0, "maximum": 9, "enum": [1, 2], "default": 1},
    {"type": "number", "minimum": -1.7976931348623157e308, "enum": [0.5]},
    {"anyOf": [{"type": "boolean"}, {"type": "null"}], "default": None, "not": {"const": 1}},
    {"type": ["boolean", "null"], "description": None, "enum": None, "items": None},
    {"type": "array", "items": [{"type": "boolean"}], "additionalItems": False},
    {"type": "array", "items": True, "maxItems": 0},
    {
        "type": "object",
        "required": True,
        "properties": {"a": {"type": "any", "const": 1}, "b": False},
        "maxProperties": 1,
    },
    {"type": "boolean", "nullable": True, "if": {"const": True}, "then": {}},
]
