"""Reinforcement learning: rollouts, rewards and losses, over the engine and the trainer."""
