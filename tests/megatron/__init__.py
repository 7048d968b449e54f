import os

import pytest

# Compiling Megatron's small fused functions and tuning Mamba's kernels would take minutes in every rank.
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
os.environ.setdefault("MAMBA_DETERMINISTIC", "1")

pytest.register_assert_rewrite("tests.megatron.runs")
