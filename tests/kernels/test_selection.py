import json
import types

import jax
import pytest

import tunix_like as tl
from tests import tiny
from tests.training.test_out_of_memory import said, trained
from tunix_like.cli.main import main
from tunix_like.devices import sharding
from tunix_like.kernels import attention, cached_attention, cudnn, selection, tree_attention
from tunix_like.kernels.attention_options import AttentionOptions, Kernel

CUDNN = frozenset({Kernel.CUDNN_CAUSAL, Kernel.CUDNN_DECODE})


def without_kernels(options):
    return AttentionOptions(options.scale, options.window, options.soft_cap)


def right_causal(q, k, v, options):
    return attention.plain_causal(q, k, v, options)


def right_decode(q, k, v, filled, options):
    return cached_attention.cached_attention(q, k, v, filled, None, without_kernels(options))


def refusing(*_):
    raise jax.errors.JaxRuntimeError("INTERNAL: No valid engine configs")


WRONG = {
    "a gradient that is a tenth too small": (
        "causal",
        lambda q, k, v, options: right_causal(
            q, 0.9 * k + 0.1 * jax.lax.stop_gradient(k), v, options
        ),
    ),
    "one position that is off": ("causal", lambda *x: right_causal(*x).at[1, -1, 0].multiply(0.5)),
    "no causal kernel for this card": ("causal", refusing),
    "a key past the length": (
        "cached",
        lambda q, k, v, filled, options: right_decode(q, k, v, filled + 1, options),
    ),
    "statistics for the first head alone": (
        "cached",
        lambda *x: (right_decode(*x)[0], right_decode(*x)[1].at[..., 1:].set(0)),
    ),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch, tmp_path):
    """Offers cuDNN's two kernels, for which the reference stands in. Nothing is cached."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(selection, "offered", lambda heads, device: CUDNN)
    monkeypatch.setattr(cudnn, "causal", right_causal)
    monkeypatch.setattr(cudnn, "cached", right_decode)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("fault", WRONG)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_wrong_kernel_is_replaced_and_the_other_is_kept(monkeypatch, caplog, fault):
    name, wrong = WRONG[fault]
    monkeypatch.setattr(cudnn, name, wrong)
    model, _ = tiny.load(compute_dtype="bfloat16")
    failed = Kernel.CUDNN_CAUSAL if name == "causal" else Kernel.CUDNN_DECODE
    assert {layer.mixer.options.kernels for layer in model.spec.layers} == {CUDNN - {failed}}
    (line,) = said(caplog)
    assert (
        line.startswith(f"{failed} failed its check")
        and "tunix-like check" in line
        and "\n" not in line
    )


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_run_with_wrong_kernels_ends_with_the_references_results(monkeypatch, tmp_path):
    def run(name, **options):
        config = {
            "max_steps": 2,
            "batch_size": 4,
            "learning_rate": 1e-3,
            "output_dir": tmp_path / name,
        }
        return trained(tiny.rl_learner(tiny.load(**options), **config))

    for fault in ("a gradient that is a tenth too small", "a key past the length"):
        monkeypatch.setattr(cudnn, *WRONG[fault])
    tiny.assert_close(run("fused"), run("plain", attention="plain"), 0)
    notes = json.loads((tmp_path / "fused/settings.json").read_text())["failed_kernels"]
    assert len(notes) == 2 and "key gradients differ" in notes[0]


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_pass_is_remembered_for_those_head_sizes_only(monkeypatch):
    compared, compare = [], selection.compare
    monkeypatch.setattr(
        selection, "compare", lambda *args: compared.append(args[1].dim) or compare(*args)
    )
    for head_dim in (16, 16, 8):
        assert tiny.load(tiny.folder(head_dim=head_dim))[0].source.failed_kernels == ()
    assert compared == [16, 16, 8, 8]


@pytest.mark.parametrize(
    ("capability", "dim", "dtype", "soft_cap", "is_offered"),
    [
        ("9.0", 256, "bfloat16", None, True),
        ("8.0", 128, "float16", None, True),
        ("8.9", 256, "bfloat16", None, False),
        ("7.5", 128, "float16", None, False),
        ("9.0", 128, "float32", None, False),
        ("9.0", 128, "bfloat16", 50.0, False),
    ],
)
def test_cudnn_is_offered_where_it_runs(capability, dim, dtype, soft_cap, is_offered):
    client = types.SimpleNamespace(platform_version="cuda 13000")
    device = types.SimpleNamespace(platform="gpu", compute_capability=capability, client=client)
    heads = selection.Heads(8, 2, dim, dtype, AttentionOptions(0.1, soft_cap=soft_cap))
    assert selection.offered(heads, device) == (CUDNN if is_offered else set())


def test_a_kernels_later_failure_names_the_setting():
    with (
        pytest.raises(tl.UserError, match=r"--attention plain.*tunix-like check"),
        sharding.using(sharding.make_mesh()),
    ):
        raise jax.errors.JaxRuntimeError("INTERNAL: Mosaic failed to compile TPU kernel")


@pytest.mark.interfaces
def test_check_passes_here_and_fails_with_a_wrong_kernel(monkeypatch, capsys, tmp_path):
    main(["check"])
    report = capsys.readouterr().out
    assert (
        f"jax {jax.__version__}" in report
        and "Everything passed" in report
        and report.count("  ok  ") == 6
    )
    monkeypatch.setattr(
        selection, "tree_attention", lambda *x: 1.1 * tree_attention.tree_attention(*x)
    )
    monkeypatch.setattr("tunix_like.diagnostics.trials.STEPS", 1)
    jax.clear_caches()
    with pytest.raises(SystemExit, match="1"):
        main(["check"])
    jax.clear_caches()
    assert capsys.readouterr().out.count("FAILED  tree attention") == 4
