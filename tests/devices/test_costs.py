import pytest

from tunix_like.devices import costs, hlo
from tunix_like.devices.chips import CHIPS

H100 = CHIPS["h100"]
MIB = 2**20
PROGRAM = """HloModule example, num_partitions=16

%look_up (table: bf16[32768,1024], ids: s32[512]) -> f32[512,1024] {
  %ids = s32[512]{0} parameter(1)
  %table = bf16[32768,1024]{1,0} parameter(0)
  %rows = bf16[512,1024]{1,0} gather(%table, %ids), offset_dims={1}
  ROOT %wide = f32[512,1024]{1,0} convert(%rows)
}

%write (cache: bf16[64,1024,1024], new: bf16[1,1024,1024], at: s32[]) -> bf16[64,1024,1024] {
  %cache = bf16[64,1024,1024]{2,1,0} parameter(0)
  %new = bf16[1,1024,1024]{2,1,0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %written = bf16[64,1024,1024]{2,1,0} dynamic-update-slice(%cache, %new, %at, %at, %at)
}

%body (state: (bf16[4096,8192], bf16[2048,8192])) -> (bf16[4096,8192], bf16[2048,8192]) {
  %state = (bf16[4096,8192]{1,0}, /*index=1*/bf16[2048,8192]{1,0}) parameter(0)
  %x = bf16[4096,8192]{1,0} get-tuple-element(%state), index=0
  %w = bf16[2048,8192]{1,0} get-tuple-element(%state), index=1
  %product = bf16[4096,2048]{1,0} dot(%x, %w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  ROOT %next = (bf16[4096,8192]{1,0}, bf16[2048,8192]{1,0}) tuple(%x, %w)
}

ENTRY %main (a: bf16[32768,1024]) -> f32[512,1024] {
  %a = bf16[32768,1024]{1,0} parameter(0)
  %b = s32[512]{0} parameter(1)
  %c = bf16[64,1024,1024]{2,1,0} parameter(2)
  %d = bf16[1,1024,1024]{2,1,0} parameter(3)
  %e = s32[] parameter(4)
  %f = (bf16[4096,8192]{1,0}, bf16[2048,8192]{1,0}) parameter(5)
  %embed = f32[512,1024]{1,0} fusion(%a, %b), kind=kLoop, calls=%look_up
  %append = bf16[64,1024,1024]{2,1,0} fusion(%c, %d, %e), kind=kLoop, calls=%write
  %loop = (bf16[4096,8192]{1,0}, bf16[2048,8192]{1,0}) while(%f), condition=%body, body=%body
  %negated = f32[512,1024]{1,0} negate(%embed)
  %sum = f32[512,1024]{1,0} all-reduce-start(%negated), replica_groups=[2,8]<=[16], to_apply=%body
  ROOT %done = f32[512,1024]{1,0} all-reduce-done(%sum)
}
"""


def test_each_kernel_is_counted_as_worked_by_hand():
    module = hlo.parse(PROGRAM)
    found = {
        instruction.name: cost
        for instruction, cost in costs.itemize(module, module.entry, H100, costs.Usage(steps=3))
    }
    assert list(found) == ["embed", "append", "product", "negated", "sum"]
    assert (found["embed"].bytes_read, found["embed"].bytes_written) == (MIB + 512 * 4, 2 * MIB)
    assert (found["append"].bytes_read, found["append"].bytes_written) == (2 * MIB + 4, 2 * MIB)
    assert (found["negated"].bytes_read, found["negated"].bytes_cached) == (0, 2 * MIB)
    flops = 2 * 4096 * 2048 * 8192
    assert (found["product"].flops, found["product"].bytes_read) == (3 * flops, 3 * 96 * MIB)
    each = costs.KERNEL_SECONDS + flops / (costs.MATMUL_EFFICIENCY * 798e12)
    assert found["product"].seconds == pytest.approx(3 * each)
    assert found["sum"].collective_bytes == 2 * 2 * MIB * 7 / 8
    assert found["sum"].seconds == pytest.approx(costs.LINK_LATENCY + 3.5 * MIB / 370e9)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("{{0,4},{1,5},{2,6},{3,7}}", [0, 4]),
        ("[2,4]<=[8]", [0, 1, 2, 3]),
        ("[4,2]<=[2,4]T(1,0)", [0, 4]),
        ("mesh['a'=2,'b'=4] {'a'}", [0, 4]),
        ("mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", [0, 2, 4, 6]),
        ("{}", list(range(8))),
    ],
)
def test_each_spelling_of_a_collectives_groups(groups, expected):
    collective = hlo.Instruction(
        "sum", "all-reduce", [], [], f", replica_groups={groups}, to_apply=%add", None
    )
    assert hlo.first_group(collective, 8) == expected
