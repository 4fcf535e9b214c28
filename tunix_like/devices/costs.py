"""Counts a compiled program's operations, memory traffic and collectives, and estimates its time from them.

Each kernel takes the longer of its operations' time and its bytes' time, plus a fixed time to start. Kernels and
collectives run one after another.
"""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tunix_like.devices import hlo
from tunix_like.devices.chips import Chip
from tunix_like.devices.hlo import Computation, Instruction, Module

# The shares of a chip's limits that real kernels reach, fitted to profiles of an H100.
MATMUL_EFFICIENCY = 0.9
ATTENTION_EFFICIENCY = 0.3
BANDWIDTH_EFFICIENCY = 0.9
KERNEL_SECONDS = 3e-6
# A kernel's result that takes up to this share of the L2 cache is read from there, and this many times as fast.
L2_SHARE = 0.25
L2_SPEEDUP = 2
# These two are assumptions: no collective has been timed.
LINK_LATENCY = 10e-6
NETWORK_LATENCY = 30e-6

# These launch nothing, or only wait for what was counted when it started.
FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "add-dependency", "opt-barrier", "partition-id", "replica-id"),
}
COLLECTIVES = {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"}
SLICES = {"slice", "dynamic-slice", "gather"}
IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # with the operand that holds the update
RELAYOUTS = {"bitcast", "reshape", "transpose", "copy", "convert"}


@dataclass(frozen=True)
class Usage:
    """What a call does that its program's text does not say."""

    steps: int = 1  # of an outermost loop whose length depends on the data
    filled: tuple[
        tuple[tuple[int, ...], float], ...
    ] = ()  # each KV cache's shape on a device, and the share in use
    costly_branches: bool = (
        False  # whether a conditional takes its slowest branch, and not its fastest
    )


@dataclass(frozen=True)
class Cost:
    """For one device."""

    flops: float = 0
    bytes_read: float = 0  # from the device's memory
    bytes_cached: float = 0  # read from its L2 cache, where an earlier kernel left them
    bytes_written: float = 0
    collectives: float = 0
    collective_bytes: float = 0
    collective_seconds: float = 0
    seconds: float = 0  # with the collectives'

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            *(
                mine + theirs
                for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
            )
        )

    def __mul__(self, times: float) -> "Cost":
        return Cost(*(times * value for value in vars(self).values()))


@functools.lru_cache(1024)
def estimate(module: Module, chip: Chip, usage: Usage) -> Cost:
    """The cost of one call."""
    return sum((cost for _, cost in itemize(module, module.entry, chip, usage)), Cost())


def decode_loop(module: Module) -> Computation:
    """The body of the program's largest outermost loop."""
    bodies = [body for one in module.entry.instructions for body in module.called(one, "body")]
    return max(bodies, key=lambda body: len(body.instructions))


def itemize(
    module: Module, computation: Computation, chip: Chip, usage: Usage
) -> Iterator[tuple[Instruction, Cost]]:
    """Each kernel and collective that a computation runs, with the cost of all of its repetitions."""
    for instruction in computation.instructions:
        opcode = instruction.opcode.removesuffix("-start")
        if opcode in FREE or opcode.endswith("-done"):
            continue
        if opcode == "while":
            (body,) = module.called(instruction, "body")
            is_outermost = computation is module.entry
            trips = _known_trips(instruction) or (
                usage.steps if is_outermost else _blocks_read(module, body, usage)
            )
            yield from ((inner, cost * trips) for inner, cost in itemize(module, body, chip, usage))
        elif opcode == "conditional":
            branches = [
                list(itemize(module, branch, chip, usage))
                for name in ("branch_computations", "true_computation", "false_computation")
                for branch in module.called(instruction, name)
            ]
            pick = max if usage.costly_branches else min
            yield from pick(branches, key=lambda items: sum(cost.seconds for _, cost in items))
        elif opcode in ("call", "async"):
            (called,) = module.called(instruction, "to_apply") or module.called(
                instruction, "calls"
            )
            yield from itemize(module, called, chip, usage)
        elif opcode in COLLECTIVES:
            yield instruction, _collective(module, instruction, opcode, chip)
        else:
            yield instruction, _kernel(module, instruction, chip, usage)


def _known_trips(loop: Instruction) -> int | None:
    found = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)
    return int(found[1]) if found else None


def _blocks_read(module: Module, body: Computation, usage: Usage) -> float:
    """An inner loop of unknown length reads a KV cache block by block, as far as the cache is filled."""
    for instruction in _with_fused(module, body):
        if instruction.opcode == "dynamic-slice":
            whole, block = instruction.operands[0].shapes[0], instruction.shapes[0]
            for shape, share in usage.filled:
                if math.prod(shape) == whole.size:
                    blocks = whole.size / block.size
                    return min(
                        share * blocks + 0.5, blocks
                    )  # on average, half of the last block is not yet filled
    return 1


def _with_fused(module: Module, computation: Computation) -> Iterator[Instruction]:
    for instruction in computation.instructions:
        yield instruction
        for fused in module.called(instruction, "calls"):
            yield from _with_fused(module, fused)


def _kernel(module: Module, instruction: Instruction, chip: Chip, usage: Usage) -> Cost:
    if "__cudnn$fmha" in instruction.attributes:
        return _attention(instruction, chip, usage)
    if instruction.opcode == "fusion":
        (fused,) = module.called(instruction, "calls")
        assert fused.root
        inside = list(_with_fused(module, fused))
        parameters = {one.number: one for one in fused.instructions if one.opcode == "parameter"}
        shares = [
            _share_read(parameters[i], parameters[i].users)
            for i in range(len(instruction.operands))
        ]
        written = _bytes_written(fused.root)
    else:
        inside = [instruction]
        shares = [_share_read(one, [instruction]) for one in instruction.operands]
        # A library call's last result is its workspace.
        written = (
            instruction.shapes[0].bytes
            if "__cublas" in instruction.attributes
            else _bytes_written(instruction)
        )
    flops = arithmetic_seconds = 0.0
    for product in inside:
        if count := _product_flops(product):
            in_float32 = product.operands[0].shapes[0].dtype == "f32"
            flops += count
            arithmetic_seconds += count / (
                MATMUL_EFFICIENCY * (chip.single_flops if in_float32 else chip.half_flops)
            )
    return _bounded(instruction, flops, arithmetic_seconds, shares, written, chip)


def _bounded(
    kernel: Instruction,
    flops: float,
    arithmetic_seconds: float,
    shares: list[float],
    written: float,
    chip: Chip,
) -> Cost:
    """`shares` say how much of each operand the kernel reads."""
    read = cached = 0.0
    for operand, share in zip(kernel.operands, shares, strict=True):
        if _is_cached(operand, chip):
            cached += share * operand.bytes
        else:
            read += share * operand.bytes
    memory_seconds = (read + written + cached / L2_SPEEDUP) / (
        BANDWIDTH_EFFICIENCY * chip.bandwidth
    )
    return Cost(
        flops,
        read,
        cached,
        written,
        seconds=KERNEL_SECONDS + max(arithmetic_seconds, memory_seconds),
    )


def _is_cached(value: Instruction, chip: Chip) -> bool:
    """Whether a value is a small result of an earlier kernel. A weight never is, nor a cache updated in place."""
    if not chip.architecture or value.bytes > L2_SHARE * chip.architecture.l2_bytes:
        return False
    producer = hlo.origin(value)
    return producer.opcode != "parameter" and "scatter" not in producer.name


def _share_read(value: Instruction, users: list[Instruction]) -> float:
    """How much of a value its users read: a slice reads only a part, and an update in place reads nothing."""
    share = 0.0
    for user in users:
        is_first = user.operands[0] is value
        if is_first and user.opcode in SLICES:
            share += user.shapes[0].size / max(value.shapes[0].size, 1)
        elif user.opcode in RELAYOUTS and user.users and value.opcode in {"parameter", *RELAYOUTS}:
            share += _share_read(user, user.users)
        elif not (is_first and user.opcode in IN_PLACE):
            return 1.0
    return min(share, 1.0)


def _bytes_written(result: Instruction) -> float:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_bytes_written, result.operands))
    return (
        result.operands[IN_PLACE[result.opcode]].bytes
        if result.opcode in IN_PLACE
        else result.bytes
    )


def _product_flops(instruction: Instruction) -> float:
    """The operations of a matrix product, and 0 for anything else."""
    if instruction.opcode == "dot":
        side, summed = 0, instruction.integers("lhs_contracting_dims")
    elif instruction.opcode == "custom-call" and "__cublas" in instruction.attributes:
        side, summed = 0, instruction.integers("lhs_contracting_dimensions")
    elif labels := re.search(
        r"\bdim_labels=\w+?_(\w+)->", instruction.attributes
    ):  # a TPU's are convolutions
        side, summed = 1, [labels[1].index("i")]
    else:
        return 0.0
    dims = instruction.operands[side].shapes[0].dims
    return 2.0 * instruction.shapes[0].size * math.prod(dims[axis] for axis in summed)


def _attention(call: Instruction, chip: Chip, usage: Usage) -> Cost:
    """A call to cuDNN, which skips masked blocks and the unfilled part of a cache."""
    queries, keys = (operand.shapes[0] for operand in call.operands[:2])
    filled = (
        dict(usage.filled).get(keys.dims, 1.0)
        if '"mask_type":"PADDING"' in call.attributes
        else 1.0
    )
    visible = 0.5 if '"mask_type":"CAUSAL"' in call.attributes else filled
    products = 5 if "Backward" in call.attributes else 2
    flops = 2 * products * visible * math.prod(call.integers("dimensions")) * queries.dims[-1]
    shares = [1.0, filled, filled, *[1.0] * len(call.operands[3:])]
    written = sum(shape.bytes for shape in call.shapes[:-1])
    return _bounded(
        call, flops, flops / (ATTENTION_EFFICIENCY * chip.half_flops), shares, written, chip
    )


def _collective(module: Module, instruction: Instruction, kind: str, chip: Chip) -> Cost:
    group = hlo.first_group(instruction, module.partitions)
    given, others = sum(operand.bytes for operand in instruction.operands), len(group) - 1
    received = {
        "all-gather": given * others,
        "all-reduce": 2 * given * others / len(group),
        "reduce-scatter": given * others / len(group),
        "all-to-all": given * others / len(group),
        "collective-permute": given,
    }[kind]
    hosts = len({device // chip.devices_per_host for device in group})
    seconds = collective_seconds(received, chip, len(group), hosts)
    return Cost(
        collectives=1, collective_bytes=received, collective_seconds=seconds, seconds=seconds
    )


def collective_seconds(received_bytes: float, chip: Chip, devices: int, hosts: int = 1) -> float:
    """The time of a ring over some devices. Across hosts, each device brings a network link of its own."""
    if hosts == 1:
        return LINK_LATENCY + received_bytes / chip.link_bandwidth
    return NETWORK_LATENCY + received_bytes / min(
        chip.link_bandwidth, chip.network_bandwidth * devices / hosts
    )


def transfer(size: float, chip: Chip) -> Cost:
    """The cost of a copy from other devices."""
    seconds = collective_seconds(size, chip, 2)
    return Cost(collective_bytes=size, collective_seconds=seconds, seconds=seconds)
