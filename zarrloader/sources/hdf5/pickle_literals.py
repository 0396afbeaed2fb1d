"""Reads the plain values in a pickle without unpickling it. pandas keeps column names and texts in HDF5 as pickles.

``pickletools`` lists the opcodes, and this module follows those that build values, lists, tuples and dicts. Nothing is
imported, called or constructed. Any other object becomes an ``Opaque``.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from typing import Any

#: Opcodes whose argument is their value.
_VALUES = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "NONE"}
    | {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "STRING", "BINSTRING", "SHORT_BINSTRING"}
    | {"BINBYTES", "SHORT_BINBYTES"}
)
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False)
class Opaque:
    """Stands for an object that the pickle would have imported or constructed."""

    #: The dotted name of a global, or of the global that would have been called.
    name: str
    state: Any = None


def read_literal(data: bytes) -> Any:
    """Return a pickle's value.

    Raises ``ValueError`` if the pickle is malformed, or has an opcode that is not followed.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_from(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    try:
        for opcode, argument, _ in pickletools.genops(data):
            match opcode.name:
                case name if name in _VALUES:
                    stack.append(argument)
                case "MEMOIZE":
                    memo[len(memo)] = stack[-1]
                case "PUT" | "BINPUT" | "LONG_BINPUT":
                    memo[int(str(argument))] = stack[-1]
                case "GET" | "BINGET" | "LONG_BINGET":
                    stack.append(memo[int(str(argument))])
                case "NEWTRUE" | "NEWFALSE":
                    stack.append(opcode.name == "NEWTRUE")
                case "MARK":
                    marks.append(len(stack))
                case "EMPTY_LIST":
                    stack.append([])
                case "LIST":
                    stack.append(pop_from(marks.pop()))
                case "APPEND" | "APPENDS":
                    items = pop_from(marks.pop() if opcode.name == "APPENDS" else -1)
                    stack[-1].extend(items)
                case "DICT":
                    items = pop_from(marks.pop())
                    stack.append(dict(zip(items[::2], items[1::2])))
                case "SETITEM":
                    key, value = pop_from(-2)
                    stack[-1][key] = value
                case "TUPLE":
                    stack.append(tuple(pop_from(marks.pop())))
                case name if name in _TUPLE_LENGTHS:
                    stack.append(tuple(pop_from(len(stack) - _TUPLE_LENGTHS[name])))
                case "GLOBAL":
                    stack.append(Opaque(str(argument).replace(" ", ".")))
                case "STACK_GLOBAL":
                    stack.append(Opaque(".".join(pop_from(-2))))
                case "REDUCE":
                    stack.append(Opaque(pop_from(-2)[0].name))
                case "BUILD":
                    state = stack.pop()
                    stack[-1].state = state
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case name:
                    raise ValueError(f"the pickle opcode {name} is not read")
        return stack.pop()
    except (LookupError, AttributeError, TypeError) as error:
        raise ValueError("a pickle is malformed") from error
