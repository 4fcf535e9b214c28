import types

import pytest

from tunix_like.cli.main import main
from tunix_like.devices import chips, environment
from tunix_like.devices.targets import Target


@pytest.mark.parametrize(
    ("text", "expected"),
    [("H100", "h100:1"), (" t4:4", "t4:4"), ("a100-40GB:64", "a100:64"), ("v6e:8", "v6e:8")],
)
def test_a_target_is_a_name_and_a_count(text, expected):
    assert str(Target.parse(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rtx4090", "Unknown device 'rtx4090'"),
        ("", "Choose from h100, h200, a100"),
        ("h100:0", "from 1 to 64"),
        ("h100:128", "from 1 to 64"),
        ("h100:two", "from 1 to 64"),
        ("h100:12", "multiple of 8"),
        ("v5p:2", "has 4, 8, 16, 32, 64 chips"),
    ],
)
def test_a_bad_target_gets_one_line(capsys, text, message):
    with pytest.raises(SystemExit, match="2"):
        main(["sft", "--model=m", "--data=sums", f"--dry_run={text}"])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("platform", "kind", "name"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3", "h100"),
        ("gpu", "NVIDIA A100-SXM4-40GB", "a100"),
        ("gpu", "NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("gpu", "Tesla T4", "t4"),
        ("gpu", "NVIDIA L40S", None),
        ("tpu", "TPU v5 lite", "v5e"),
        ("tpu", "TPU v5", "v5p"),
        ("cpu", "cpu", None),
    ],
)
def test_a_device_is_known_by_its_kind(platform, kind, name):
    assert chips.identify(
        types.SimpleNamespace(platform=platform, device_kind=kind)
    ) is chips.CHIPS.get(name)


@pytest.mark.parametrize("given", [None, *environment.ALLOCATOR_VARIABLES])
def test_most_of_a_gpu_is_used_unless_the_user_has_set_the_allocator(monkeypatch, given):
    variables = {given: "0.5"} if given else {}
    monkeypatch.setattr(environment.os, "environ", dict(variables))
    monkeypatch.setattr(environment, "has_nvidia_gpu", lambda: True)
    environment.set_defaults()
    assert environment.os.environ == (variables or {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"})
    assert environment.gpu_pool_share() == (0.5 if given and "FRACTION" in given else 0.92)
