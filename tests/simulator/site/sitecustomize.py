"""Import the extension that was built for the simulator, in place of the installed one."""

import os
import sys
from importlib.util import spec_from_file_location

_FILE = os.environ.get("SIMULATED_GPU_EXTENSION")


class _Rebuilt:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, _FILE) if name == "fastformer._C" else None


if _FILE:
    sys.meta_path.insert(0, _Rebuilt)
