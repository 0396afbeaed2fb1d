"""The lists of names and texts that pandas keeps as pickles, read without unpickling them.

The opcodes are only listed, by ``pickletools``. Nothing is imported, called or constructed: whatever is not a plain
value becomes an ``Opaque`` note of what the pickle would have done.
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
    #: The dotted name of a global, or of the global that would have been called.
    name: str
    state: Any = None


def read_literal(data: bytes) -> Any:
    """Raises ``ValueError`` for a pickle of anything but values, lists, tuples, dicts and simple objects."""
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
