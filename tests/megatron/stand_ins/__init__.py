"""What lets the real Bridge, megatron-core and Transformer Engine's Python layer run without compiled libraries.

Importing this replaces Transformer Engine's kernels and the tiny model's tower sizes for the whole process, and without
a GPU also CUDA's calls and Mamba's kernels. Building, sharding, loading, adapters, routing, exchanges between ranks and
the inference context stay Megatron's own.
"""

import os

os.environ["NVTE_TORCH_COMPILE"] = "0"

from tests.megatron.runs import ON_GPU
from tests.megatron.stand_ins import devices, mamba, towers, transformer_engine

if ON_GPU:
    mamba.import_real_kernels()
    transformer_engine.install()
else:
    devices.install()
    mamba.install()
    transformer_engine.install()
    mamba.install_in_megatron()
towers.install()
