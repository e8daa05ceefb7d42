"""Reading a pickle as plain data. The opcodes are interpreted here, so nothing that a file names is imported or called."""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

MAX_OPCODES = 1_000_000  # SDXL takes about 100,000, and an optimizer's state a few times that

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "STRING", "BINSTRING",
    "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES",
    "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip


@dataclass(frozen=True)
class Global:
    """Stands in for a class or a function."""

    name: str


@dataclass(frozen=True, eq=False)
class Reference:
    """Stands in for an object that is stored outside the pickle."""

    id: Any


@dataclass(eq=False)
class Node:
    """Stands in for a dictionary, or for the result of a call. Only items under text keys are kept."""

    constructor: str = "dict"
    arguments: Any = ()
    items: dict[str, Any] = field(default_factory=dict)
    state: Any = None


def load(stream: IO[bytes], references: list[Reference] | None = None) -> Any:
    """Reads one pickle and no further, adding those it holds to `references`. Raises ValueError if it is malformed."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    def call(constructor: Any, arguments: Any) -> None:
        stack.append(Node(constructor.name if isinstance(constructor, Global) else "an object", arguments))

    def set_items(flat: list[Any]) -> None:
        stack[-1].items.update((k, v) for k, v in zip(flat[::2], flat[1::2], strict=True) if isinstance(k, str))

    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MAX_OPCODES:
                raise ValueError(f"it has more than {MAX_OPCODES} opcodes")
            match opcode.name:
                case "BINPUT" | "LONG_BINPUT" | "PUT":
                    memo[argument] = stack[-1]
                case "MEMOIZE":
                    memo[len(memo)] = stack[-1]
                case "BINGET" | "LONG_BINGET" | "GET":
                    stack.append(memo[argument])
                case name if name in _LITERALS:
                    stack.append(argument)
                case name if name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                case "MARK":
                    marks.append(len(stack))
                case "TUPLE" | "FROZENSET":
                    stack.append(tuple(pop(marks.pop())))
                case "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(pop(-int(opcode.name[-1]))))
                case "EMPTY_DICT":
                    stack.append(Node())
                case "SETITEM" | "SETITEMS":
                    set_items(pop(-2 if opcode.name == "SETITEM" else marks.pop()))
                case "EMPTY_LIST" | "EMPTY_SET":
                    stack.append([])
                case "APPEND" | "APPENDS" | "ADDITEMS":
                    items = pop(-1 if opcode.name == "APPEND" else marks.pop())
                    if isinstance(stack[-1], list):
                        stack[-1] += items
                case "GLOBAL":
                    stack.append(Global(str(argument)[:200].replace(" ", ".")))
                case "STACK_GLOBAL":
                    stack.append(Global(".".join(word[:200] for word in pop(-2))))
                case "REDUCE" | "NEWOBJ":
                    call(*pop(-2))
                case "NEWOBJ_EX":
                    call(*pop(-3)[:2])
                case "BUILD":
                    state = stack.pop()
                    stack[-1].state = state
                case "BINPERSID":
                    stack.append(Reference(stack.pop()))
                    if references is not None:
                        references.append(stack[-1])
                case "POP":
                    stack.pop()
                case "POP_MARK":
                    pop(marks.pop())
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case name:
                    raise ValueError(f"it uses the opcode {name}")
        return stack.pop()
    except (LookupError, TypeError, AttributeError):
        raise ValueError("its opcodes make no sense") from None
