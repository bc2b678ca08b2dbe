"""Descriptions and sample values of msgspec types, in terms of encoded names only."""

import msgspec
from msgspec import inspect

_SCALAR_SAMPLES = {
    inspect.StrType: "text",
    inspect.IntType: 7,
    inspect.BytesType: b"data",
    inspect.FloatType: 1.5,
    inspect.BoolType: True,
    inspect.AnyType: 7,
}


def get_tagged_structs(union):
    return {struct.tag: struct for struct in inspect.type_info(union).types}


def get_default(field):
    has_factory = field.default_factory is not msgspec.NODEFAULT
    return field.default_factory() if has_factory else field.default


def get_variants(info):
    """Return the members of a union except None, or else `info` alone, without metadata."""
    if isinstance(info, inspect.Metadata):
        return get_variants(info.type)
    if isinstance(info, inspect.UnionType):
        return [variant for member in info.types for variant in get_variants(member)]
    return [] if isinstance(info, inspect.NoneType) else [info]


def describe_fields(info, ancestors=()):
    """Map the path of each field below `info` to its default, and of each literal to True."""
    description = {}
    for variant in get_variants(info):
        if isinstance(variant, inspect.LiteralType):
            description |= {f"={value}": True for value in variant.values}
        elif isinstance(variant, inspect.CollectionType):
            description |= describe_fields(variant.item_type, ancestors)
        elif isinstance(variant, inspect.DictType):
            description |= describe_fields(variant.value_type, ancestors)
        elif isinstance(variant, inspect.StructType) and variant.cls not in ancestors:
            for index, field in enumerate(variant.fields):
                path = f".{index if variant.array_like else field.encode_name}"
                default = None if field.required else msgspec.to_builtins(get_default(field))
                description[path] = "required" if field.required else {"default": default}
                nested = describe_fields(field.type, (*ancestors, variant.cls))
                description |= {path + suffix: value for suffix, value in nested.items()}
    return description


def build_sample(info, *, all_fields, ancestors=()):
    """Return builtin values that convert to `info`, with all fields or only the required ones."""
    variant = get_variants(info)[0]
    if isinstance(variant, inspect.LiteralType):
        return variant.values[-1]
    if isinstance(variant, inspect.CollectionType):
        return [build_sample(variant.item_type, all_fields=all_fields, ancestors=ancestors)]
    if isinstance(variant, inspect.TupleType):
        return [build_sample(item, all_fields=all_fields) for item in variant.item_types]
    if isinstance(variant, inspect.DictType):
        return {"key": build_sample(variant.value_type, all_fields=all_fields, ancestors=ancestors)}
    if not isinstance(variant, inspect.StructType):
        return _SCALAR_SAMPLES[type(variant)]
    all_fields = all_fields and variant.cls not in ancestors
    sample = {variant.tag_field: variant.tag} if variant.tag else {}
    for field in variant.fields:
        if not field.required and isinstance(get_default(field), bool) and all_fields:
            sample[field.encode_name] = not get_default(field)
        elif field.required or all_fields:
            sample[field.encode_name] = build_sample(
                field.type, all_fields=all_fields, ancestors=(*ancestors, variant.cls)
            )
    return list(sample.values()) if variant.array_like else sample
