"""The environment that a job inherits, and the variables that avlm adds to it."""

from pathlib import Path

from avlm.config.environment import slurm_job_id, variables
from avlm.config.launch import Launch

_OFFLINE = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "LOCAL_FILES_ONLY")
_COMPILE_CACHES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CUDA_CACHE_PATH": "cuda"}
_FINDS_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "TORCHELASTIC_")
_ALLOCATION_NAMES = (
    "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES", "TMPDIR", "TEMP", "TMP", "RANK", "WORLD_SIZE",
    "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "INSIDE_AVLM_INFERENCE_SESSION",
)  # fmt: skip


def inherited_environment(launch: Launch) -> dict[str, str]:
    """For sbatch and srun. From inside an allocation, its CPU binding and the like would break the new job."""
    stale = set(filter(_describes_an_allocation, variables)) if slurm_job_id() else set()
    return {name: value for name, value in variables.items() if name not in stale} | launch.exported


def _describes_an_allocation(name: str) -> bool:
    return name in _ALLOCATION_NAMES or (name.startswith(_ALLOCATION_PREFIXES) and name not in _FINDS_THE_CLUSTER)


def job_variables(launch: Launch, scratch: Path, is_batch: bool) -> dict[str, str]:
    """Defaults, each of which the user's own value replaces. `scratch` is on a node's own disk."""
    offline = next((variables[name] for name in _OFFLINE if variables.get(name)), "1")
    defaults = {
        "CACHE_DIR": str(launch.cache_dir),
        "HF_HOME": str(launch.cache_dir / "huggingface"),
        "XDG_CACHE_HOME": str(launch.cache_dir),
        **dict.fromkeys(_OFFLINE, offline),
        # On a shared disk, one node may read a kernel that another is still writing.
        **{name: str(scratch / folder) for name, folder in _COMPILE_CACHES.items()},
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUNBUFFERED": "1",
    }
    if launch.backend == "automodel":
        defaults |= {"HF_ENABLE_PARALLEL_LOADING": "true", "HF_PARALLEL_LOADING_WORKERS": "2"}
        if is_batch:
            defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return {name: variables.get(name) or value for name, value in defaults.items()}
