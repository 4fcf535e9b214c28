"""The parts of reinforcement learning that no algorithm owns: roles, rollout graphs and batches."""
