"""Real models' jobs, compiled for real GPUs through the command line."""

import dataclasses
import json

import pytest

from benchmarks import workloads
from tunix_like.cli.main import main
from tunix_like.devices import costs, dry_run, hlo, simulation
from tunix_like.diagnostics import random_model

pytestmark = pytest.mark.dry_run

PROMPT = COMPLETION = 256
SMALLEST_MATRIX = 2**17  # elements; an adapter's factors and the norms are smaller
SMOLLM2_360M = workloads.CONFIGS["qwen3-0.6b"] | {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "head_dim": 64,
    "max_position_embeddings": 8192,
}


@dataclasses.dataclass
class Job:
    config: dict
    plan: dict
    simulation: simulation.Simulation

    @property
    def decode(self):
        return next(
            one for one in self.simulation.launches if one.program and one.program.name == "decode"
        )

    def kernels(self, computation):
        chip, usage = self.simulation.target.chip, costs.Usage(0)
        return list(costs.itemize(self.decode.program.module, computation, chip, usage))

    @property
    def decode_loop(self):
        return costs.decode_loop(self.decode.program.module)

    def weights_moved(self, computation):
        """Returns the kernels that take in all of a matrix which is never written.

        Only collectives, and kernels without a product, count.
        """
        moved = []
        for kernel, cost in self.kernels(computation):
            for operand in kernel.operands:
                shape = operand.shapes[0]
                is_given = (
                    kernel in computation.instructions and hlo.origin(operand).opcode == "parameter"
                )
                is_matrix = len(shape.dims) >= 2 and shape.size >= SMALLEST_MATRIX
                takes_all = cost.collectives or (not cost.flops and cost.bytes_read >= shape.bytes)
                if is_given and is_matrix and takes_all:
                    moved.append(kernel)
        return moved

    def bytes_read_for_the_last_token(self):
        module, chip = self.decode.program.module, self.simulation.target.chip
        full = costs.Usage(filled=tuple((shape, 1.0) for shape, _ in self.decode.usage.filled))
        return sum(
            cost.bytes_read for _, cost in costs.itemize(module, self.decode_loop, chip, full)
        )

    def least_bytes_per_token(self, generated=COMPLETION / 2):
        """Counts the matrices that a token is multiplied with, and the live caches.

        By default, the caches are as full as they are on average.
        """
        config, mesh, batch = (
            self.config,
            self.plan["phases"]["rollout"]["mesh"],
            self.plan["batches"]["rollout"],
        )
        queries, keys = (
            config["head_dim"] * config[name]
            for name in ("num_attention_heads", "num_key_value_heads")
        )
        layers, dim = config["num_hidden_layers"], config["hidden_size"]
        weights = (
            layers * dim * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
            + config["vocab_size"] * dim
        )
        positions = batch["completions"] * (PROMPT / 8 + generated) / mesh["data"]
        return 2 * (weights + layers * 2 * keys * positions) / mesh["tp"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    simulations, conclude = [], dry_run.conclude

    def keeping_the_simulation(*args, **kwargs):
        simulations.append(simulation.current())
        return conclude(*args, **kwargs)

    def run(command, model, target, *flags, rows=32, **changes):
        config = (
            (workloads.CONFIGS[model] if isinstance(model, str) else model)
            | {"dtype": "bfloat16"}
            | changes
        )
        random_model.write_without_weights(tmp_path / "model", config)
        name = {"grpo": "grpo", "sft": "sft-real", "dpo": "dpo-real"}[command]
        work = dataclasses.replace(workloads.WORKLOADS["gpu"][name], rows=rows, steps=1)
        if config["vocab_size"] < workloads.CONFIGS[work.model]["vocab_size"]:
            work = dataclasses.replace(work, model="small")
        paths = {
            "model": tmp_path / "model",
            "data": workloads.write_rows(work, tmp_path),
            "output_dir": tmp_path,
        }
        given = [
            f"--{flag}={value}"
            for flag, value in (paths | {"batch_size": rows, "dry_run": target}).items()
        ]
        main([command, *given, *flags, *["--reward=length"] * (command == "grpo")])
        return Job(config, json.loads((tmp_path / "plan.json").read_text()), simulations[-1])

    monkeypatch.setattr(dry_run, "conclude", keeping_the_simulation)
    return run


def assert_fits_as_planned(plan):
    assert plan["fits"] and plan["peak_bytes"] <= plan["available_bytes"]
    assert plan["peak_bytes"] <= plan["planned_bytes"] <= 1.3 * plan["peak_bytes"]


@pytest.mark.parametrize(
    ("model", "target", "flags", "dtype", "tp"),
    [
        ("qwen3-0.6b", "h100", [], "bfloat16", 1),
        ("qwen3-0.6b", "t4", ["--lora.rank=32"], "float16", 1),
        ("qwen3-0.6b", "h100:8", [], "bfloat16", 1),
        ("qwen3-8b", "h100:8", [], "bfloat16", 8),
        ("qwen3-8b", "h100:64", [], "bfloat16", 8),
        ("qwen3-8b", "l4", ["--lora.rank=16"], "bfloat16", 1),
        ("qwen3-1.7b", "a100", [], "bfloat16", 1),
    ],
    ids=lambda value: "".join(value) if isinstance(value, list) else None,
)
def test_grpo_fits_and_decodes_without_waste(run, model, target, flags, dtype, tp):
    job = run("grpo", model, target, *flags)
    plan, kernels = job.plan, job.kernels(job.decode_loop)
    planned, read = plan["planned_bytes"] / plan["peak_bytes"], plan["decode_bytes_read_per_token"]
    print(
        f"{target}: planned {planned:.3f} of the peak, "
        f"read {read / job.least_bytes_per_token():.3f} of the least"
    )
    last_token = job.bytes_read_for_the_last_token() / job.least_bytes_per_token(COMPLETION)
    print(f"{last_token:.3f} for the last token")
    print(f"{plan['peak_bytes'] / 2**30:.1f} GiB, {plan['seconds_per_step']:.2f} s a step")
    assert_fits_as_planned(plan)
    assert plan["compute_dtype"] == dtype
    assert (
        plan["phases"]["rollout"]["mesh"]["fsdp"] == 1
        and plan["phases"]["rollout"]["mesh"]["tp"] == tp
    )
    assert (
        job.weights_moved(job.decode_loop)
        == job.weights_moved(job.decode.program.module.entry)
        == []
    )
    assert 1 <= last_token <= 1.25
    # A T4 has no fused attention, so it reads a part-filled cache in blocks and merges their
    # results in memory.
    assert 1 <= read / job.least_bytes_per_token() <= (1.4 if target == "t4" else 1.25)

    layers = job.config["num_hidden_layers"]
    collectives = [kernel for kernel, cost in kernels if cost.collectives]
    assert len(collectives) <= (2 * layers + 4 if tp > 1 else 1)
    assert tp > 1 or plan["decode_collective_bytes_per_token"] < 100
    fused = sum("__cudnn$fmha" in kernel.attributes for kernel, _ in kernels)
    assert fused == (0 if target == "t4" else 2 * layers)


def test_fsdp_in_the_rollout_mesh_is_seen_to_gather_weights(run):
    job = run(
        "grpo",
        "qwen3-0.6b",
        "h100:2",
        '--role_to_mesh={"rollout": {"fsdp": 2}}',
        rows=2,
        num_hidden_layers=1,
    )
    assert job.weights_moved(job.decode_loop)
    assert job.plan["decode_collective_bytes_per_token"] > 151936 * 1024 * 2 / 2


def test_a_4_bit_base_is_expanded_once_a_call_where_there_is_room(run):
    job = run("grpo", "qwen3-8b", "l4", "--lora.base_bits=4", rows=4, num_hidden_layers=2)
    assert_fits_as_planned(job.plan)
    assert job.weights_moved(job.decode_loop) == []
    assert job.plan["decode_bytes_read_per_token"] <= 1.25 * job.least_bytes_per_token()


@pytest.mark.parametrize("command", ["sft", "dpo"])
@pytest.mark.parametrize(("model", "target"), [("qwen3-1.7b", "t4"), ("qwen3-4b", "a100")])
def test_the_notebooks_adapters_fit(run, command, model, target):
    assert_fits_as_planned(run(command, model, target, "--lora.rank=16", rows=16).plan)


def test_the_notebook_on_algorithms_fits_a_t4(run):
    assert_fits_as_planned(
        run("grpo", SMOLLM2_360M, "t4", "--beta=0", "--max_tokens_to_generate=16", rows=4).plan
    )
