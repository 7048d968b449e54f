"""The paths that users know: the driver, its loaders, and each training stack's configs."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)  # the playbooks have modules here too
