"""A pickle interpreter that can only build data.

`pickle.Unpickler` with a strict `find_class` is not enough: a file could still set attributes on whatever it is handed,
allocate gigabytes for its memo, or overflow the C stack by hashing a deep tuple. Here the standard library only splits
the stream into instructions. A name in the file is never looked up anywhere but in the tables of `builders`.
"""

import pickletools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from workbench.checkpoints import limits
from workbench.checkpoints.formats.builders import BUILDERS, CONSTANTS, FINISHERS, checked_key
from workbench.checkpoints.formats.subclasses import with_state
from workbench.checkpoints.limits import Damaged, OverLimit
from workbench.checkpoints.placeholder import Placeholder

_LITERAL_KINDS = ("int", "int_or_bool", "float", "str", "bytes", "bytes_or_str", "bytearray")
_LITERALS = frozenset(
    opcode.name for opcode in pickletools.opcodes if any(made.name in _LITERAL_KINDS for made in opcode.stack_after)
)
_FRESH: dict[str, Callable[[], object]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": bool,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": set,
}
_PUTS = frozenset({"BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"})
_GETS = frozenset({"BINGET", "LONG_BINGET", "GET"})
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def _no_storages(_: Any) -> Any:
    raise Damaged("it is corrupt (it refers to tensor data that it does not have)")


def unpickle(stream: Any, persistent: Callable[[Any], Any] = _no_storages) -> Any:
    """Read one pickle. `stream` is a BytesIO or an mmap, whose reads never allocate more than it holds."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    unfinished: dict[Placeholder, int] = {}  # where in the memo each placeholder lies, in case BUILD replaces it
    argument: Any
    for step, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        name = opcode.name
        if name in _PUTS:
            index = len(memo) if argument is None else argument
            memo[index] = stack[-1]
            if type(stack[-1]) is Placeholder:
                unfinished[stack[-1]] = index
        elif name in _LITERALS:
            stack.append(argument)
        elif name in _GETS:
            stack.append(memo[argument])
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif name in _FRESH:
            stack.append(_FRESH[name]())
        elif name in _TUPLES:
            stack[-_TUPLES[name] :] = [tuple(stack[-_TUPLES[name] :])]
        elif name in ("REDUCE", "NEWOBJ"):
            arguments = stack.pop()
            stack[-1] = _call(stack[-1], arguments)
        elif name == "BINPERSID":
            stack[-1] = persistent(stack[-1])
        elif pickletools.markobject in opcode.stack_before:
            items, stack = stack, outer.pop()
            _close_mark(name, argument, items, stack)
        elif name == "BUILD":
            state, target = stack.pop(), stack[-1]
            if type(target) is Placeholder:  # the attributes of a dict, such as `_metadata`, are dropped
                stack[-1] = _build(target, state)
                if target in unfinished:
                    memo[unfinished.pop(target)] = stack[-1]
        elif name == "STOP":
            return stack.pop()
        else:
            _rare_step(name, argument, stack)
        if step > limits.PICKLE_STEPS:
            raise OverLimit("its pickle", limits.PICKLE_STEPS, "instructions")
    raise AssertionError("genops ends with STOP or raises")


def _close_mark(name: str, argument: Any, items: list[Any], stack: list[Any]) -> None:
    if name == "TUPLE":
        stack.append(tuple(items))
    elif name == "SETITEMS":
        _set_items(stack[-1], zip(items[::2], items[1::2], strict=True))
    elif name in ("APPENDS", "ADDITEMS"):
        _extend(stack[-1], items)
    elif name == "LIST":
        stack.append(items)
    elif name == "DICT":
        stack.append({})
        _set_items(stack[-1], zip(items[::2], items[1::2], strict=True))
    elif name == "FROZENSET":
        stack.append(frozenset(map(checked_key, items)))
    elif name == "INST":
        stack.append(_call(_named(*argument.split(" ", 1)), tuple(items)))
    elif name == "OBJ":
        stack.append(_call(items[0], tuple(items[1:])))


def _rare_step(name: str, argument: Any, stack: list[Any]) -> None:
    if name == "GLOBAL":
        stack.append(_named(*argument.split(" ", 1)))
    elif name == "STACK_GLOBAL":
        stack[-2:] = [_named(*stack[-2:])]
    elif name == "SETITEM":
        value, key = stack.pop(), stack.pop()
        _set_items(stack[-1], [(key, value)])
    elif name == "APPEND":
        value = stack.pop()
        _extend(stack[-1], [value])
    elif name == "NEWOBJ_EX":
        keywords, arguments = stack.pop(), stack.pop()
        stack[-1] = _call(stack[-1], arguments)
        _set_items(stack[-1], keywords.items())
    elif name == "POP":
        del stack[-1:]
    elif name == "DUP":
        stack.append(stack[-1])
    elif name not in ("PROTO", "FRAME"):
        raise Damaged(f"its pickle uses the instruction {name}, which torch.save never writes")


def _named(module: object, name: object) -> Any:
    if not isinstance(module, str) or not isinstance(name, str):
        raise Damaged("it is corrupt (the name of a class is not text)")
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module).replace("numpy.core", "numpy._core")
    dotted = f"{module}.{name}"
    return CONSTANTS[dotted] if dotted in CONSTANTS else Placeholder(dotted)


def _call(function: object, arguments: object) -> Any:
    if type(function) is not Placeholder or type(arguments) is not tuple:
        raise Damaged("it is corrupt (its pickle calls something that is not a class or a function)")
    name = function.type_name
    if name == "torch._tensor._rebuild_from_type_v2":  # a tensor subclass, or a tensor with attributes
        return with_state(_call(arguments[0], arguments[2]), arguments[3])
    if name == "copyreg._reconstructor":
        return Placeholder(arguments[0].type_name, () if arguments[2] is None else arguments[2:])
    built = BUILDERS[name](*arguments) if name in BUILDERS else NotImplemented
    return Placeholder(name, arguments) if built is NotImplemented else built


def _build(target: Placeholder, state: Any) -> Any:
    finished = FINISHERS[target.type_name](target, state) if target.type_name in FINISHERS else NotImplemented
    if finished is not NotImplemented:
        return finished
    parts = state if type(state) is tuple and len(state) == 2 else (state,)  # a class with slots has two
    if all(part is None or isinstance(part, dict) for part in parts):
        for part in parts:
            vars(target).update(part or {})
    else:
        target._state = state
    return target


def _set_items(target: Any, items: Iterable[tuple[Any, Any]]) -> None:
    fields = vars(target) if type(target) is Placeholder else target
    if not isinstance(fields, dict):
        raise Damaged("it is corrupt (its pickle sets an item of something that is not a dict)")
    for key, value in items:
        fields[key if type(key) is str else checked_key(key)] = value


def _extend(target: Any, items: list[Any]) -> None:
    if type(target) is set:
        target.update(map(checked_key, items))
    elif type(target) in (list, deque):
        target.extend(items)
    elif type(target) is Placeholder:
        target._elements.extend(items)
    else:
        raise Damaged("it is corrupt (its pickle appends to something that is not a list)")
