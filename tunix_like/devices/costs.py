"""Estimates a compiled program's time from its operations, memory traffic and collectives.

This is a roofline model, in which kernels and collectives run one after another:

    kernel seconds     = launch time + max(operations / FLOP rate, bytes / memory bandwidth)
    collective seconds = latency + bytes received / link bandwidth
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tunix_like.devices import hlo, hlo_counts
from tunix_like.devices.chips import Chip
from tunix_like.devices.hlo import Computation, Instruction, Module

# The shares of a chip's limits that real kernels reach, fitted to profiles of an H100.
MATMUL_EFFICIENCY = 0.9
ATTENTION_EFFICIENCY = 0.3
BANDWIDTH_EFFICIENCY = 0.9
# The time to launch a kernel.
KERNEL_SECONDS = 3e-6
# A kernel's result that takes up to L2_SHARE of the L2 cache is read L2_SPEEDUP times as fast.
L2_SHARE = 0.25
L2_SPEEDUP = 2
# These two are assumptions: no collective has been timed.
LINK_LATENCY = 10e-6
NETWORK_LATENCY = 30e-6

OPCODES_WITHOUT_KERNEL = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "add-dependency",
    "opt-barrier",
    "partition-id",
    "replica-id",
}
COLLECTIVES = {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"}


@dataclass(frozen=True)
class Usage:
    """The facts about one call that depend on its data, and so are not in its program's text.

    Attributes:
        steps: The number of iterations of an outermost loop whose length is not fixed.
        filled: For each KV cache, its shape on one device and the share of it that is in use.
        costly_branches: Whether a conditional takes its slowest branch, and not its fastest.
    """

    steps: int = 1
    filled: tuple[tuple[tuple[int, ...], float], ...] = ()
    costly_branches: bool = False


@dataclass(frozen=True)
class Cost:
    """The work and the time of one device. Costs can be added, and multiplied by a number."""

    flops: float = 0
    bytes_read: float = 0  # from the device's memory
    bytes_cached: float = 0  # read from its L2 cache, where an earlier kernel left them
    bytes_written: float = 0
    collectives: float = 0
    collective_bytes: float = 0
    collective_seconds: float = 0
    seconds: float = 0  # includes `collective_seconds`

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __mul__(self, times: float) -> "Cost":
        return Cost(**{name: times * value for name, value in vars(self).items()})


def total(items: Iterable[tuple[Instruction, Cost]]) -> Cost:
    """Adds up the costs that `itemize` yields."""
    return sum((cost for _, cost in items), Cost())


@functools.lru_cache(1024)
def estimate(module: Module, chip: Chip, usage: Usage) -> Cost:
    """Returns the cost of one call of a program."""
    return total(itemize(module, module.entry, chip, usage))


def decode_loop(module: Module) -> Computation:
    """Returns the body of the program's largest outermost loop."""
    bodies = []
    for instruction in module.entry.instructions:
        bodies += module.called(instruction, "body")
    return max(bodies, key=lambda body: len(body.instructions))


def itemize(
    module: Module, computation: Computation, chip: Chip, usage: Usage
) -> Iterator[tuple[Instruction, Cost]]:
    """Yields each kernel and collective that a computation runs, with the cost of all its runs."""
    for instruction in computation.instructions:
        # An asynchronous operation has a "-start" and a "-done", and is counted when it starts.
        opcode = instruction.opcode.removesuffix("-start")
        if opcode in OPCODES_WITHOUT_KERNEL or opcode.endswith("-done"):
            continue
        if opcode == "while":
            is_outermost = computation is module.entry
            yield from _itemize_loop(module, instruction, is_outermost, chip, usage)
        elif opcode == "conditional":
            yield from _itemize_conditional(module, instruction, chip, usage)
        elif opcode in ("call", "async"):
            callees = module.called(instruction, "to_apply") or module.called(instruction, "calls")
            (callee,) = callees
            yield from itemize(module, callee, chip, usage)
        elif opcode in COLLECTIVES:
            yield instruction, _collective_cost(module, instruction, opcode, chip)
        elif "__cudnn$fmha" in instruction.attributes:
            yield instruction, _cudnn_attention_cost(instruction, chip, usage)
        elif instruction.opcode == "fusion":
            yield instruction, _fusion_cost(module, instruction, chip)
        else:
            yield instruction, _single_operation_cost(instruction, chip)


def _itemize_loop(
    module: Module, loop: Instruction, is_outermost: bool, chip: Chip, usage: Usage
) -> Iterator[tuple[Instruction, Cost]]:
    (body,) = module.called(loop, "body")
    iterations: float | None = hlo_counts.known_trip_count(loop)
    if not iterations:
        iterations = usage.steps if is_outermost else _cache_blocks_read(module, body, usage)
    for instruction, cost in itemize(module, body, chip, usage):
        yield instruction, cost * iterations


def _cache_blocks_read(module: Module, body: Computation, usage: Usage) -> float:
    """Returns the mean number of iterations of an inner loop whose length is not fixed.

    Such a loop reads a KV cache block by block, as far as the cache is filled.
    """
    for instruction in module.instructions_with_fused(body):
        if instruction.opcode != "dynamic-slice":
            continue
        array_size = instruction.operands[0].shapes[0].size
        for cache_shape, filled_share in usage.filled:
            if math.prod(cache_shape) == array_size:
                block_count = array_size / instruction.shapes[0].size
                # On average, half of the last block is not yet filled.
                return min(filled_share * block_count + 0.5, block_count)
    return 1


def _itemize_conditional(
    module: Module, conditional: Instruction, chip: Chip, usage: Usage
) -> list[tuple[Instruction, Cost]]:
    branches = []
    for attribute in ("branch_computations", "true_computation", "false_computation"):
        for branch in module.called(conditional, attribute):
            branches.append(list(itemize(module, branch, chip, usage)))
    pick = max if usage.costly_branches else min
    return pick(branches, key=lambda items: total(items).seconds)


def _fusion_cost(module: Module, fusion: Instruction, chip: Chip) -> Cost:
    (fused,) = module.called(fusion, "calls")
    assert fused.root
    shares_by_index = {
        instruction.parameter_index: hlo_counts.share_read(instruction, instruction.users)
        for instruction in fused.instructions
        if instruction.opcode == "parameter"
    }
    shares_read = [shares_by_index[index] for index in range(len(fusion.operands))]
    bytes_written = hlo_counts.bytes_written(fused.root)
    flops, compute_seconds = _matmul_work(module.instructions_with_fused(fused), chip)
    return _roofline(fusion, flops, compute_seconds, shares_read, bytes_written, chip)


def _single_operation_cost(kernel: Instruction, chip: Chip) -> Cost:
    shares_read = [hlo_counts.share_read(operand, [kernel]) for operand in kernel.operands]
    bytes_written = hlo_counts.bytes_written(kernel)
    if hlo_counts.is_cublas_call(kernel):
        bytes_written = kernel.shapes[0].bytes  # its last result is only its workspace
    flops, compute_seconds = _matmul_work([kernel], chip)
    return _roofline(kernel, flops, compute_seconds, shares_read, bytes_written, chip)


def _matmul_work(instructions: Iterable[Instruction], chip: Chip) -> tuple[float, float]:
    """Returns the operations of the matrix products among `instructions`, and their seconds."""
    total_flops = 0.0
    seconds = 0.0
    for instruction in instructions:
        flops = hlo_counts.matmul_flops(instruction)
        if flops:
            in_float32 = instruction.operands[0].shapes[0].dtype == "f32"
            peak_rate = chip.single_flops if in_float32 else chip.half_flops
            total_flops += flops
            seconds += flops / (MATMUL_EFFICIENCY * peak_rate)
    return total_flops, seconds


def _cudnn_attention_cost(call: Instruction, chip: Chip, usage: Usage) -> Cost:
    """Returns the cost of cuDNN's attention, which skips masked blocks and unfilled cache."""
    queries = call.operands[0].shapes[0]
    keys = call.operands[1].shapes[0]
    filled_share = 1.0
    if '"mask_type":"PADDING"' in call.attributes:
        filled_share = dict(usage.filled).get(keys.dims, 1.0)
    visible_share = 0.5 if '"mask_type":"CAUSAL"' in call.attributes else filled_share

    matmuls = 5 if "Backward" in call.attributes else 2
    score_count = math.prod(call.integers("dimensions"))
    head_dim = queries.dims[-1]
    flops = 2 * matmuls * visible_share * score_count * head_dim
    compute_seconds = flops / (ATTENTION_EFFICIENCY * chip.half_flops)

    shares_read = [1.0] * len(call.operands)
    shares_read[1:3] = [filled_share, filled_share]  # the keys and the values
    bytes_written = sum(shape.bytes for shape in call.shapes[:-1])  # the last is its workspace
    return _roofline(call, flops, compute_seconds, shares_read, bytes_written, chip)


def _roofline(
    kernel: Instruction,
    flops: float,
    compute_seconds: float,
    shares_read: list[float],
    bytes_written: float,
    chip: Chip,
) -> Cost:
    """Returns the cost of a kernel that reads the given share of each of its operands."""
    bytes_read = 0.0
    bytes_cached = 0.0
    for operand, share in zip(kernel.operands, shares_read, strict=True):
        if _is_in_l2_cache(operand, chip):
            bytes_cached += share * operand.bytes
        else:
            bytes_read += share * operand.bytes
    traffic = bytes_read + bytes_written + bytes_cached / L2_SPEEDUP
    memory_seconds = traffic / (BANDWIDTH_EFFICIENCY * chip.bandwidth)
    return Cost(
        flops=flops,
        bytes_read=bytes_read,
        bytes_cached=bytes_cached,
        bytes_written=bytes_written,
        seconds=KERNEL_SECONDS + max(compute_seconds, memory_seconds),
    )


def _is_in_l2_cache(value: Instruction, chip: Chip) -> bool:
    """Returns whether a value is a small result of an earlier kernel on a GPU.

    A weight never is, and neither is a KV cache that a scatter has updated in place.
    """
    if not chip.architecture or value.bytes > L2_SHARE * chip.architecture.l2_bytes:
        return False
    producer = hlo.origin(value)
    return producer.opcode != "parameter" and "scatter" not in producer.name


def _collective_cost(module: Module, collective: Instruction, opcode: str, chip: Chip) -> Cost:
    group = hlo.first_group(collective, module.partitions)
    peers = len(group) - 1
    input_bytes = sum(operand.bytes for operand in collective.operands)
    received_bytes = {
        "all-gather": input_bytes * peers,
        "all-reduce": 2 * input_bytes * peers / len(group),
        "reduce-scatter": input_bytes * peers / len(group),
        "all-to-all": input_bytes * peers / len(group),
        "collective-permute": input_bytes,
    }[opcode]
    host_count = len({device // chip.devices_per_host for device in group})
    seconds = collective_seconds(received_bytes, chip, len(group), host_count)
    return Cost(
        collectives=1, collective_bytes=received_bytes, collective_seconds=seconds, seconds=seconds
    )


def collective_seconds(received_bytes: float, chip: Chip, devices: int, hosts: int = 1) -> float:
    """Returns the time of a ring collective in which each device receives `received_bytes`."""
    if hosts == 1:
        return LINK_LATENCY + received_bytes / chip.link_bandwidth
    # Each of a host's devices brings a network link of its own.
    host_bandwidth = chip.network_bandwidth * devices / hosts
    return NETWORK_LATENCY + received_bytes / min(chip.link_bandwidth, host_bandwidth)


def transfer(received_bytes: float, chip: Chip) -> Cost:
    """Returns the cost of a copy from other devices."""
    seconds = collective_seconds(received_bytes, chip, devices=2)
    return Cost(collective_bytes=received_bytes, collective_seconds=seconds, seconds=seconds)
