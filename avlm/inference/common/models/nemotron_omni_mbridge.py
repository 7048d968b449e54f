"""Loads Nemotron Omni from Megatron-Bridge's files. The files tell their kind, so both names lead to one loader."""

from avlm.inference.common.models.nemotron_omni_hf import load

__all__ = ["load"]
