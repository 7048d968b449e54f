"""The paths that users know: the driver, its loaders, and each training stack's configs."""
