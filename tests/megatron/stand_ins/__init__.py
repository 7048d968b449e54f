"""What lets the real Bridge, megatron-core and Transformer Engine's Python layer run the tiny model on a CPU.

Importing this replaces CUDA's calls and kernels, and the towers' sizes, for the whole process. Building, sharding,
loading, adapters, routing, exchanges between ranks and the inference context stay Megatron's own.
"""

import os

os.environ |= {"TORCHDYNAMO_DISABLE": "1", "NVTE_TORCH_COMPILE": "0"}

from tests.megatron.stand_ins import devices, mamba, towers, transformer_engine

devices.install()
mamba.install()
transformer_engine.install()
mamba.install_in_megatron()
towers.install()
