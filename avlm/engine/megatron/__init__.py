"""Answers with Megatron's own model, in Megatron's own arithmetic."""
