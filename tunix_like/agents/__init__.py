"""Multi-turn rollouts: environments, tools and trees."""
