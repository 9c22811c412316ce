"""Protobuf message classes from a table of their fields, so that no generated code ties us to one protobuf version."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field: Any = descriptor_pb2.FieldDescriptorProto


def messages(package: str, syntax: str, table: Mapping[str, str]) -> Any:
    """Fields are written `NUMBER NAME TYPE`, with `[]` after a repeated one's type, and commas between them."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax=syntax)
    for name, fields in table.items():
        message = file.message_type.add(name=name)
        for number, field, kind in (each.split() for each in fields.split(",") if each):
            label, kind = (
                _Field.LABEL_REPEATED if kind.endswith("[]") else _Field.LABEL_OPTIONAL,
                kind.removesuffix("[]"),
            )
            typed = (
                {"type_name": f".{package}.{kind}"}
                if kind in table
                else {"type": getattr(_Field, f"TYPE_{kind.upper()}")}
            )
            message.field.add(name=field, number=int(number), label=label, **typed)
    # A pool of its own, since Paddle's generated classes may be in the default one.
    return SimpleNamespace(
        **{
            name.rpartition(".")[2]: kind
            for name, kind in message_factory.GetMessages([file], descriptor_pool.DescriptorPool()).items()
        }
    )
