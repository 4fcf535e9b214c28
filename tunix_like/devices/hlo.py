"""Parses HLO, the text of a program that XLA has optimized.

A module is a list of computations, and a computation a list of instructions, one on each line:

    ENTRY %main (x: f32[8,4]) -> f32[8,8] {
      %x = f32[8,4]{1,0} parameter(0)
      ROOT %y = f32[8,8]{1,0} dot(%x, %x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
    }
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

COMPUTATION_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>\S+) = (?P<type>.*?) "
    r"(?P<opcode>[a-z][a-z0-9-]*)\((?P<operands>.*?)\)(?P<attributes>.*)"
)
ARRAY_TYPE = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
NAME = re.compile(r"%([\w.-]+)")

# XLA has four ways to write the groups of devices in a collective. The fourth, `{}`, means all.
# {{0,4},{1,5}}
LISTED_GROUPS = re.compile(r"(?:replica_groups|source_target_pairs)=\{\{(?P<first>[\d,]+)\}")
# [4,2]<=[2,4]T(1,0)
RESHAPED_GROUPS = re.compile(r"replica_groups=\[\d+,(?P<size>\d+)\]<=(?P<order>\S+?),?(?: |$)")
# mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}
MESH_GROUPS = re.compile(
    r"replica_groups=mesh\[(?P<mesh>.*?)\](?:, device_ids=\((?P<order>.*?)\))? \{(?P<axes>.*?)\}"
)


class Shape(NamedTuple):
    """An array's type, such as `bf16[512,1024]`."""

    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        element_bytes = int(bits[0]) / 8 if bits else 1  # `pred` has no number
        return self.size * element_bytes


@dataclass(eq=False, repr=False)
class Instruction:
    """One line of a computation, which also stands for the value that it computes.

    Attributes:
        name: Its name, without the %.
        opcode: Its operation, such as "dot" or "fusion".
        shapes: The arrays in its result. There are several if that is a tuple.
        operands: The instructions whose results it reads.
        attributes: The rest of its line.
        parameter_index: Which of its computation's parameters it is, if it is one.
        users: The instructions that read its result.
    """

    name: str
    opcode: str
    shapes: list[Shape]
    operands: list["Instruction"]
    attributes: str
    parameter_index: int | None
    users: list["Instruction"] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"%{self.name} = {self.opcode} {self.shapes}"

    @property
    def bytes(self) -> float:
        return sum(shape.bytes for shape in self.shapes)

    def integers(self, attribute: str) -> list[int]:
        """Reads a list that is written `name={0,1}` or, in the back end's JSON, `"name":[0,1]`."""
        match = re.search(rf'\b{attribute}(?:=\{{|":\[)([^}}\]]*)', self.attributes)
        return _integers_in(match[1]) if match else []


@dataclass(eq=False)
class Computation:
    """A function of the program. Its `root` is the instruction whose result it returns."""

    instructions: list[Instruction] = field(default_factory=list)
    root: Instruction | None = None


@dataclass(eq=False)
class Module:
    """A whole program, which starts at `entry` and runs on `partitions` devices."""

    computations: dict[str, Computation]
    entry: Computation
    partitions: int

    def called(self, instruction: Instruction, attribute: str) -> list[Computation]:
        """Returns the computations that an attribute such as `calls` or `body` names."""
        match = re.search(rf"\b{attribute}=(%[\w.-]+|\{{[^}}]*\}})", instruction.attributes)
        if not match:
            return []
        return [self.computations[name] for name in NAME.findall(match[1])]

    def instructions_with_fused(self, computation: Computation) -> Iterator[Instruction]:
        """Yields a computation's instructions, and those inside each of its fusions."""
        for instruction in computation.instructions:
            yield instruction
            for fused in self.called(instruction, "calls"):
                yield from self.instructions_with_fused(fused)


def parse(text: str) -> Module:
    """Parses the result of `jax.stages.Compiled.as_text`."""
    computations: dict[str, Computation] = {}
    instructions: dict[str, Instruction] = {}
    current = Computation()
    entry = current
    for line in text.splitlines():
        if header := COMPUTATION_HEADER.match(line):
            current = Computation()
            computations[header["name"]] = current
            if header["entry"]:
                entry = current
        elif match := INSTRUCTION.match(line):
            instruction = _instruction(match, instructions)
            instructions[instruction.name] = instruction
            current.instructions.append(instruction)
            if match["root"]:
                current.root = instruction

    first_line = text.partition("\n")[0]
    partitions = re.search(r"\bnum_partitions=(\d+)", first_line)
    return Module(computations, entry, int(partitions[1]) if partitions else 1)


def _instruction(match: re.Match[str], earlier: dict[str, Instruction]) -> Instruction:
    """Builds the instruction of one line, and adds it to the users of its operands."""
    arrays = ARRAY_TYPE.findall(match["type"])
    instruction = Instruction(
        name=match["name"],
        opcode=match["opcode"],
        shapes=[Shape(dtype, tuple(_integers_in(dims))) for dtype, dims in arrays],
        operands=[earlier[name] for name in NAME.findall(match["operands"])],
        # The JSON in the attributes comes with and without spaces.
        attributes=match["attributes"].replace('": ', '":'),
        parameter_index=int(match["operands"]) if match["opcode"] == "parameter" else None,
    )
    for operand in instruction.operands:
        operand.users.append(instruction)
    return instruction


def _integers_in(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def origin(value: Instruction) -> Instruction:
    """Returns the kernel or the parameter whose memory a value is a view of."""
    while value.opcode in ("bitcast", "get-tuple-element"):
        value = value.operands[0]
    return value


def first_group(collective: Instruction, partitions: int) -> list[int]:
    """Returns the devices in the first of a collective's groups."""
    if listed := LISTED_GROUPS.search(collective.attributes):
        return _integers_in(listed["first"])
    if reshaped := RESHAPED_GROUPS.search(collective.attributes):
        return _device_order(reshaped["order"])[: int(reshaped["size"])].tolist()
    if on_mesh := MESH_GROUPS.search(collective.attributes):
        return _first_group_on_mesh(on_mesh, partitions)
    return list(range(partitions))


def _first_group_on_mesh(match: re.Match[str], partitions: int) -> list[int]:
    """Returns the devices along the collective's axes, at index 0 of each other axis."""
    axis_sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", match["mesh"])}
    order = _device_order(match["order"]) if match["order"] else np.arange(partitions)
    mesh = order.reshape(list(axis_sizes.values()))
    collective_axes = re.findall(r"'(\w+)'", match["axes"])
    index = tuple(slice(None) if name in collective_axes else 0 for name in axis_sizes)
    return np.ravel(mesh[index]).tolist()


def _device_order(text: str) -> np.ndarray:
    """Reads `3,0,1,2` as it stands, and `[2,8]T(1,0)` as arange(16), reshaped and transposed."""
    if not text.startswith("["):
        return np.array(_integers_in(text))
    shape_text, _, axes_text = text.partition("T")
    shape = _integers_in(shape_text)
    axes = _integers_in(axes_text) or range(len(shape))
    return np.arange(math.prod(shape)).reshape(shape).transpose(axes).ravel()
