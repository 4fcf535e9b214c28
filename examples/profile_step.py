"""Shows where the time of a GRPO step goes, and writes a trace for Perfetto."""

import jsonargparse

import tunix_like as tl


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    batch_size: int = 4,
    trace: str = "trace.json",
):
    short = tl.RolloutConfig(max_tokens_to_generate=16)
    learner = tl.GRPOLearner(
        tl.RLCluster(*tl.load(model)), reward_fns=["last_number"], rollout_config=short
    )
    rows = tl.data.sums()[:batch_size]
    learner.step(rows)  # the first step compiles
    with tl.profile() as profile:
        learner.step(rows)
    print(profile.summary())
    profile.export_trace(trace)
    print(f"Open {trace} at https://ui.perfetto.dev")


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
