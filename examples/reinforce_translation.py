"""REINFORCE on translation, rewarded by chrF. recipes/reinforce.yaml is the same job."""

import jsonargparse

import tunix_like as tl


def main(
    source: str,
    reference: str,
    language: str = "German",
    model: str = "Qwen/Qwen3-0.6B",
    steps: int = 200,
    batch_size: int = 32,
    max_tokens: int = 128,
    output_dir: str = "out/reinforce",
):
    """
    Args:
        source: A text file with a sentence on each line.
        reference: A text file with their translations.
        language: That of the translations.
    """
    template = f"Translate into {language}. Reply with the translation alone.\n\n{{source}}"
    rows = tl.data.read(
        {"source": source, "reference": reference}, prompt_template=template, chat=True
    )
    held_out = min(max(len(rows) // 10, 1), 256)
    learner = tl.REINFORCELearner(
        rl_cluster=tl.RLCluster(*tl.load(model)),
        algo_config=tl.REINFORCEConfig(baseline="batch_mean", beta=0.05),
        reward_fns=["chrf"],
        training_config=tl.TrainingConfig(
            max_steps=steps, batch_size=batch_size, output_dir=output_dir
        ),
        rollout_config=tl.RolloutConfig(
            max_tokens_to_generate=max_tokens, chat_template_kwargs={"enable_thinking": False}
        ),
    )
    learner.train(rows[held_out:], rows[:held_out])


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
