import pytest

from scripts.generate import GENERATED, ROOT


@pytest.mark.parametrize("name", GENERATED)
def test_generated_file_is_current(name):
    assert (ROOT / name).read_text(encoding="utf-8") == GENERATED[name](), "run `make docs`"
