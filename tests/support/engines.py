"""Where `make engines` puts DeepSpeed and megatron-core, which only the ranks that use them may find."""

import os
import sys
from pathlib import Path

from tests.support.tools import ROOT

FOLDER = Path(os.environ.get("ENGINES_FOLDER") or Path(sys.prefix, "engines"))
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "exporters", FOLDER))),
    "DS_ACCELERATOR": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
}
