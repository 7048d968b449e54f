"""On the PYTHONPATH of `avlm run`, this gives the stand-ins to each process that comes to import Bridge."""

import sys


class _BeforeMegatron:
    def find_spec(self, name, path, target=None):
        if name == "avlm.families.omni.bridge.loader":
            sys.meta_path.remove(self)
            import tests.megatron.recording  # noqa: F401


sys.meta_path.insert(0, _BeforeMegatron())
