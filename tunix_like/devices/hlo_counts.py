"""Counts what one HLO instruction reads, writes and multiplies, whatever chip it runs on."""

import math
import re

from tunix_like.devices.hlo import Instruction

# These read only as much of their first operand as they return.
SLICES = {"slice", "dynamic-slice", "gather"}
# These update their first operand in place. Each has the index of the operand with the new values.
IN_PLACE_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}
# Inside a fusion, these pass on only the elements that their own users ask for.
RELAYOUTS = {"bitcast", "reshape", "transpose", "copy", "convert"}


def is_cublas_call(instruction: Instruction) -> bool:
    return "__cublas" in instruction.attributes


def share_read(value: Instruction, users: list[Instruction]) -> float:
    """Returns the share of a value that `users` read, from 0 to 1."""
    comes_from_memory = value.opcode == "parameter" or value.opcode in RELAYOUTS
    share = 0.0
    for user in users:
        is_first_operand = user.operands[0] is value
        if is_first_operand and user.opcode in SLICES:
            share += user.shapes[0].size / max(value.shapes[0].size, 1)
        elif is_first_operand and user.opcode in IN_PLACE_UPDATES:
            continue  # the array is written to, and not read
        elif comes_from_memory and user.opcode in RELAYOUTS and user.users:
            share += share_read(user, user.users)
        else:
            return 1.0
    return min(share, 1.0)


def bytes_written(result: Instruction) -> float:
    """Returns the bytes written for a result. An update in place writes only the new values."""
    if result.opcode in ("tuple", "bitcast"):
        return sum(bytes_written(operand) for operand in result.operands)
    if result.opcode in IN_PLACE_UPDATES:
        return result.operands[IN_PLACE_UPDATES[result.opcode]].bytes
    return result.bytes


def matmul_flops(instruction: Instruction) -> float:
    """Returns 2 * output size * contracted size for a matrix product, and 0 for anything else."""
    if instruction.opcode == "dot":
        operand = instruction.operands[0]
        contracted_axes = instruction.integers("lhs_contracting_dims")
    elif instruction.opcode == "custom-call" and is_cublas_call(instruction):
        operand = instruction.operands[0]
        contracted_axes = instruction.integers("lhs_contracting_dimensions")
    elif filter_labels := re.search(r"\bdim_labels=\w+?_(\w+)->", instruction.attributes):
        # A TPU's products are convolutions, which contract the filter's input features, "i".
        operand = instruction.operands[1]
        contracted_axes = [filter_labels[1].index("i")]
    else:
        return 0.0
    contracted_size = math.prod(operand.shapes[0].dims[axis] for axis in contracted_axes)
    return 2.0 * instruction.shapes[0].size * contracted_size


def known_trip_count(loop: Instruction) -> int | None:
    """Returns the number of a `while` loop's iterations, if the compiler could work it out."""
    match = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)
    return int(match[1]) if match else None
