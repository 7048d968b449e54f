"""Megatron-Bridge's checkpoints, read without Megatron and without running anything that they hold."""
