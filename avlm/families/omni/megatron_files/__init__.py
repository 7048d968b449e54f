"""Omni's tensors in Megatron-Bridge's files, under the hub's names and in its layout."""
