import sys

from tests.harness.processes import ROOT

sys.path.insert(0, str(ROOT / "examples"))  # as Python does for a script
