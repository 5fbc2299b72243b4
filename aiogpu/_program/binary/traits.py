"""Reads from compiled code what each kernel does, itself or in the functions that it calls."""

import contextlib
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from aiogpu._program.binary import images

_COMMENT = re.compile(r"//.*")
_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\([^()]*\)\s*)?([\w$%]+)")
_READS_BARRIER = re.compile(r"%envreg[12]\b")
_TRAPS = re.compile(r"\btrap;")
_CALL = re.compile(r"\bcall(?:\.uni)?\s+(?:\([^()]*\)\s*,\s*)?([\w$%]+)")
_MAY_TAKE_LONG = re.compile(r"\b(?:call|brx|nanosleep|mbarrier|griddepcontrol)[.\s]")
_BRANCH = re.compile(r"\bbra(?:\.uni)?\s+([\w$%]+)")
_LABEL = re.compile(r"(?<![\w$%.:])([\w$%]+)\s*:(?!:)")
_WORD = re.compile(r"[\w$%]+")
_VARIABLES = re.compile(r"(?<!\S)(?<!\.ptr\s)\.global\s([^;=]*)(?:=([^;]*))?;")
_NAME = re.compile(r"(?<![\w.$])(?!\d)[\w$]+")
_INSTRUCTION = re.compile(r"(?<![\w.$%])([a-z]\w*)(?:\.[\w:]+)+\s+([^;]*);")
_DERIVE_AN_ADDRESS = {"mov", "cvta", "add", "sub", "mad", "selp"}
_ONLY_READ = {"ld", "ldu", "setp", "prefetch"}
# Strings, virtual tables, and the constants of CUDA's headers and of our probe.
_CONSTANT = re.compile(
    r"\$str|__unnamed_|__cudart_|_ZT[VIS]|_ZN\d+__nv_"
    r"|_ZN(?:\d+_INTERNAL_\w+?)?(?:4cuda|6thrust|3cub|18cooperative_groups|12aiogpu_probe)\d"
)
_TRAP_OPCODE, _HAS_CONSTANT_OPERAND = 0x95C, 0x200


class Traits(NamedTuple):
    """The symbols of the kernels that have each trait. None means that any kernel may have it."""

    cooperative: Collection[str] = ()
    """`this_grid()` reads the address of the driver's barrier from two environment registers, and
    `sync()` traps if there is none. A kernel that only asks for its size or its ranks has no trap.
    """
    printing: Collection[str] | None = None
    stateful: Collection[str] | None = None
    """They use a global that some kernel may change."""
    loop_free: Collection[str] = ()
    """They only branch forward, and neither call nor sleep. Only PTX shows that."""


def read_traits(code: bytes) -> Traits:
    """`code` is PTX, a cubin or a fatbin."""
    if not code.startswith((images.ELF_MAGIC, images.FATBIN_MAGIC)):
        return _of_ptx(_COMMENT.sub("", code.decode(errors="replace")))
    parts = list(_parts(code))
    if not parts:
        return Traits()
    return Traits(
        {symbol for each in parts for symbol in each.cooperative},
        None if any(each.printing is None or each.printing for each in parts) else (),
        None if any(each.stateful is None or each.stateful for each in parts) else (),
    )


def _parts(code: bytes) -> Iterator[Traits]:
    """Those of each image that is not compressed."""
    if code.startswith(images.ELF_MAGIC):
        with contextlib.suppress(*images.DAMAGED):
            cubin = images.parse_cubin(code)
            yield Traits(
                {symbol for symbol in cubin.kernels if _synchronizes_grid(cubin, symbol)},
                None if b"vprintf" in code else (),
                () if all(map(_CONSTANT.match, cubin.variables)) else None,
            )
        return
    position = 16
    while position + 64 <= len(code):
        header, size, packed_size = struct.unpack_from("<4xIQI", code, position)
        part = code[position + header : position + header + size]
        is_code = part.startswith(images.ELF_MAGIC) or images.is_ptx(part.decode(errors="replace"))
        if is_code and not packed_size:
            yield read_traits(part)
        position += max(header + size, 64)


def _synchronizes_grid(cubin: images.Cubin, symbol: str) -> bool:
    """Machine code has the environment registers in constant memory, at an offset for each chip."""
    code = cubin.sections.get(f".text.{symbol}", b"")
    offset = 0x258 if cubin.arch >= 100 else 0x48 if cubin.arch == 90 else 0x90
    # From sm_100 on, a load to a uniform register has the offset one bit lower.
    operands = {offset << 1, offset} if cubin.arch >= 100 else {offset << 1}
    words = [word for (word,) in struct.iter_unpack("<Q8x", code[: len(code) & -16])]
    return any(word & 0xFFF == _TRAP_OPCODE for word in words) and any(
        word & _HAS_CONSTANT_OPERAND and word >> 37 & 0x3FFFFF in operands for word in words
    )


def _of_ptx(ptx: str) -> Traits:
    initializers = {
        name: value for names, value in _VARIABLES.findall(ptx) for name in _NAME.findall(names)
    }
    _, *parts = _FUNCTION.split(_VARIABLES.sub("", ptx))
    bodies: dict[str, str] = defaultdict(str)
    for symbol, body in zip(parts[1::3], parts[2::3], strict=True):
        bodies[symbol] += body  # a declaration may come first

    kernels = {name for kind, name in zip(parts[::3], parts[1::3], strict=True) if kind == "entry"}
    mentioned = _WORD.findall(_CALL.sub("", _FUNCTION.sub("", ptx)))
    address_taken = (bodies.keys() & mentioned) - kernels
    mutable = _mutable_variables(initializers, bodies.values())

    def code_of(kernel: str) -> str:
        reached, unvisited = {}, [kernel]
        while unvisited:
            if (symbol := unvisited.pop()) in bodies and symbol not in reached:
                reached[symbol] = bodies[symbol]
                unvisited += _CALL.findall(bodies[symbol])
                if ".callprototype" in bodies[symbol]:  # a call by pointer
                    unvisited += address_taken
        return "".join(reached.values())

    code = {kernel: code_of(kernel) for kernel in kernels}
    return Traits(
        {
            name
            for name, each in code.items()
            if _READS_BARRIER.search(each) and _TRAPS.search(each)
        },
        {name for name, each in code.items() if "vprintf" in _CALL.findall(each)},
        {name for name, each in code.items() if mutable and mutable & {*_WORD.findall(each)}},
        {name for name, each in code.items() if _is_loop_free(each)},
    )


def _is_loop_free(code: str) -> bool:
    if _MAY_TAKE_LONG.search(code):
        return False
    # Inline assembly may repeat a label, and then its first place counts.
    places = {label[1]: label.start() for label in reversed(list(_LABEL.finditer(code)))}
    return all(places.get(branch[1], 0) > branch.start() for branch in _BRANCH.finditer(code))


def _mutable_variables(initializers: dict[str, str], bodies: Collection[str]) -> set[str]:
    """Those whose address goes anywhere but to a load. PTX does not say which are const."""
    variables = {name for name in initializers if not _CONSTANT.match(name)}
    mutable = set()
    for name in variables:
        if targets := variables.intersection(_WORD.findall(initializers[name])):
            mutable |= {name, *targets}
    for body in bodies:
        if variables.isdisjoint(_WORD.findall(body)):
            continue
        derived_from: dict[str, list[str]] = defaultdict(list)
        unvisited = []
        for operation, operands in _INSTRUCTION.findall(body):
            if operation in _DERIVE_AN_ADDRESS and not operands.startswith("{"):
                result, _, sources = operands.partition(",")
                derived_from[result.strip()] += _WORD.findall(sources)
            elif operation not in _ONLY_READ:
                unvisited += _WORD.findall(operands)
        while unvisited:
            if (word := unvisited.pop()) in variables:
                mutable.add(word)
            unvisited += derived_from.pop(word, ())
    return mutable
