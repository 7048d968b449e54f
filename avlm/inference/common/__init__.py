"""What all training stacks share."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)  # the playbooks have modules here too
