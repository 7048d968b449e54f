"""From predictions to a decision: multiple-choice scores, the judge, and the report."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)  # the playbooks have modules here too
