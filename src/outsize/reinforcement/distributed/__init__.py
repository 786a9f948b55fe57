"""Reinforcement learning on Ray actors: they sample and make gradients, and one process updates."""
