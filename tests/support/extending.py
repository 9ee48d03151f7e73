"""A copy of the package, for tests that add to it as docs/architecture.md says."""

import re
import shutil

from tests.support.tools import ROOT


def copy_package(folder):
    """Gives the copy, and a function that puts text around the start of a line in one of its files."""
    package = shutil.copytree(ROOT / "gradlens_otel", folder / "gradlens_otel")

    def insert(file, start, before, first=""):
        text = (package / file).read_text()
        (package / file).write_text(re.sub(f"(?m)^{start}", lambda found: before + found[0] + first, text))

    return package, insert
