"""Batch jobs and interactive shells. Only `node` and `meeting` run on compute nodes and may import torch."""
