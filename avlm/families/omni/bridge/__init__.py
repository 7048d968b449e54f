"""The loader of `engine: megatron`. `model`, `weights` and `adjustments` import Bridge, so it must be found first."""
