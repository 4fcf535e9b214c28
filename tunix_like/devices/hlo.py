"""Reads the text of a program that XLA has optimized."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z][a-z0-9-]*)\((?P<operands>.*?)\)(?P<rest>.*)"
)
ARRAY_TYPE = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
NAME = re.compile(r"%([\w.-]+)")


class Shape(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) / 8 if bits else 1)


@dataclass(eq=False, repr=False)
class Instruction:
    name: str
    opcode: str
    shapes: list[Shape]  # of its result, which may be a tuple
    operands: list["Instruction"]
    attributes: str  # the rest of its line
    number: int | None  # of a parameter
    users: list["Instruction"] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"%{self.name} = {self.opcode} {self.shapes}"

    @property
    def bytes(self) -> float:
        return sum(shape.bytes for shape in self.shapes)

    def integers(self, attribute: str) -> list[int]:
        """A list such as `lhs_contracting_dims={0,1}`, or one in the JSON of the back end's settings."""
        found = re.search(rf'\b{attribute}(?:=\{{|":\[)([^}}\]]*)', self.attributes)
        return [int(number) for number in re.findall(r"\d+", found[1])] if found else []


@dataclass(eq=False)
class Computation:
    instructions: list[Instruction] = field(default_factory=list)
    root: Instruction | None = None


@dataclass(eq=False)
class Module:
    computations: dict[str, Computation]
    entry: Computation
    partitions: int  # the number of devices that run it

    def called(self, instruction: Instruction, attribute: str) -> list[Computation]:
        """The computations that an attribute such as `calls` or `body` names."""
        found = re.search(rf"\b{attribute}=(%[\w.-]+|\{{[^}}]*\}})", instruction.attributes)
        return [self.computations[name] for name in NAME.findall(found[1])] if found else []


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    entry = current = Computation()
    by_name: dict[str, Instruction] = {}
    for line in text.splitlines():
        if header := COMPUTATION.match(line):
            current = computations[header["name"]] = Computation()
            entry = current if header["entry"] else entry
        elif found := INSTRUCTION.match(line):
            operands = [by_name[name] for name in NAME.findall(found["operands"])]
            number = int(found["operands"]) if found["opcode"] == "parameter" else None
            attributes = found["rest"].replace(
                '": ', '":'
            )  # the JSON in them comes with and without spaces
            instruction = Instruction(
                found["name"], found["opcode"], _shapes(found["type"]), operands, attributes, number
            )
            for operand in operands:
                operand.users.append(instruction)
            by_name[instruction.name] = instruction
            current.instructions.append(instruction)
            current.root = instruction if found["root"] else current.root
    partitions = re.search(r"\bnum_partitions=(\d+)", text.partition("\n")[0])
    return Module(computations, entry, int(partitions[1]) if partitions else 1)


def _shapes(text: str) -> list[Shape]:
    return [
        Shape(dtype, tuple(map(int, re.findall(r"\d+", dims))))
        for dtype, dims in ARRAY_TYPE.findall(text)
    ]


def origin(value: Instruction) -> Instruction:
    """The kernel or the parameter whose memory a value is a view of."""
    while value.opcode in ("bitcast", "get-tuple-element"):
        value = value.operands[0]
    return value


def first_group(collective: Instruction, partitions: int) -> list[int]:
    """The devices that take part in a collective with the first one. XLA has four ways to write that."""
    attributes = collective.attributes
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", attributes):
        return [int(number) for number in listed[1].split(",")]
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+?),? ", attributes + " "):
        return _device_order(counted[2])[: int(counted[1])].tolist()
    if on_mesh := re.search(
        r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", attributes
    ):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", on_mesh[1])}
        order = _device_order(on_mesh[2]) if on_mesh[2] else np.arange(partitions)
        spanned = re.findall(r"'(\w+)'", on_mesh[3])
        index = tuple(slice(None) if name in spanned else 0 for name in sizes)
        return np.ravel(order.reshape(list(sizes.values()))[index]).tolist()
    return list(range(partitions))


def _device_order(text: str) -> np.ndarray:
    """Reads `[2,8]T(1,0)` as a count that is reshaped and then transposed, and `3,0,1,2` as it stands."""
    shape, _, axes = (list(map(int, re.findall(r"\d+", part))) for part in text.partition("T"))
    if not text.startswith("["):
        return np.array(shape)
    return np.arange(math.prod(shape)).reshape(shape).transpose(axes or range(len(shape))).ravel()
