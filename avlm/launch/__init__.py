"""Starts ranks: on this machine, or through Slurm. Imports torch only to run torchrun."""
