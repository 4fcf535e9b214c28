"""The parts of RL that no algorithm owns: roles, rollout graphs, batches and the critic."""
