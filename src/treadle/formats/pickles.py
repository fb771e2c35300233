"""Reading a pickle as data. Nothing that it names is imported or called."""

import pickletools
from dataclasses import dataclass
from typing import Any

_LITERALS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_TAKES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "SETITEM": 2, "APPEND": 1}


@dataclass(eq=False, repr=False)
class Call:
    """What the pickle wanted called."""

    name: str
    arguments: Any


def parse(data: bytes) -> Any:
    """Raises ValueError for what a dictionary of tensors has no need of."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def operands(name: str) -> list[Any]:
        start = len(stack) - _TAKES[name] if name in _TAKES else marks.pop()
        taken, stack[start:] = stack[start:], []
        return taken

    argument: Any
    for opcode, argument, _ in pickletools.genops(data):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST":
                stack.append([])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(operands(name)))
            case "APPEND" | "APPENDS":
                items = operands(name)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = operands(name)
                pairs = zip(items[::2], items[1::2], strict=True)
                stack[-1].update(pair for pair in pairs if isinstance(pair[0], str))
            case "GLOBAL":
                stack.append(argument.partition(" ")[2])
            case "STACK_GLOBAL":
                del stack[-2]
            case "BINPERSID":
                stack.append(Call("persistent_load", stack.pop()))
            case "REDUCE":
                arguments, function = stack.pop(), stack.pop()
                stack.append({} if function == "OrderedDict" else Call(function, arguments))
            case "BUILD":
                stack.pop()
            case _ if name in _VALUES or name in _LITERALS:
                stack.append(_LITERALS.get(name, argument))
            case _:
                raise ValueError(f"it uses the pickle opcode {name}")
    return stack[-1]
