from scripts.surface import ROOT, surface


def test_no_promise_is_broken_and_none_is_made_by_accident():
    promised, now = (
        set((ROOT / "tests/public_surface.txt").read_text().splitlines()),
        set(surface().splitlines()),
    )
    assert sorted(promised - now) == [], "programs written against a release rely on these"
    assert sorted(now - promised) == [], "if these are meant to be public for good, add them to the file"
