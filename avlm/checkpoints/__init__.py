"""Checkpoint files to named tensors, and those into a model, with every tensor accounted for."""
