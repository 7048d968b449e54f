"""The loader of `engine: megatron`. Only `locate` and `loader` may be imported before Bridge has been found."""
