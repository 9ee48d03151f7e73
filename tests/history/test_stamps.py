"""A checkpoint is known by what it holds, and not by when it was last touched."""

import json
import os
import shutil

import numpy as np
import pytest

from gradlens_otel.checkpoints import file_state
from gradlens_otel.checkpoints.file_state import listing_of, state_of


def stamp(path):
    return listing_of(str(path)).stamp(sampled=True)


def touch(*files):
    for file in files:
        os.utime(file, ns=(0, file.stat().st_mtime_ns + 10**9))


def test_a_touched_safetensors_file_is_present_and_one_small_tensor_that_changed_is_seen(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    frozen, file = np.ones(3_000_001, np.float32), tmp_path / "model.safetensors"
    tensors = {"a": frozen, "b.adapter": np.zeros(4, np.float32), "c": frozen[:1_700_000]}
    save_file(tensors, file, {"format": "pt"})
    saved = stamp(file)
    touch(file)
    assert state_of(saved) == "present"
    save_file(tensors | {"b.adapter": np.ones(4, np.float32)}, file, {"format": "pt"})
    assert state_of(saved) == "overwritten"


@pytest.mark.parametrize(
    ("size", "changed"),
    [
        (1, slice(0, 1)),
        (10**6, slice(777_777, 777_778)),
        (10**7, slice(-1, None)),
        (10**7, slice(10**6, 1_040_000)),
    ],
)
def test_any_other_file_is_known_by_its_pieces(tmp_path, size, changed):
    content = np.zeros(size, np.uint8)
    content.tofile(file := tmp_path / "weights.bin")
    saved = stamp(file)
    touch(file)
    assert state_of(saved) == "present"
    content[changed] = 1
    content.tofile(file)
    assert state_of(saved) == "overwritten"


@pytest.mark.parametrize("files", [3, 100])
def test_a_folder_that_was_copied_back_is_present_until_it_loses_a_file(tmp_path, files):
    (folder := tmp_path / "step-9").mkdir()
    for number in range(files):
        (folder / f"shard-{number}").write_bytes(b"%d" % number * 999)
    saved = stamp(folder)
    shutil.copytree(folder.rename(tmp_path / "away"), folder)
    touch(*folder.iterdir())
    assert state_of(saved) == "present"
    (folder / "shard-1").rename(folder / "shard-x")
    assert state_of(saved) == "overwritten"


def test_a_touched_folder_may_gain_files_and_is_read_once(tmp_path, monkeypatch):
    (tmp_path / "weights").write_bytes(b"1234")
    saved, read, digest = stamp(tmp_path), [], file_state.sampled_digest
    monkeypatch.setattr(file_state, "sampled_digest", lambda *given: read.append(given) or digest(*given))
    assert (state_of(saved), read) == ("present", [])
    (tmp_path / "scores").write_bytes(b"5")
    touch(*tmp_path.iterdir())
    assert ([state_of(saved) for _ in range(3)], len(read)) == (["present"] * 3, 1)


def test_a_file_that_is_saved_over_before_it_is_read_is_not_taken_for_the_first(tmp_path):
    (file := tmp_path / "weights").write_bytes(b"1234")
    listing = listing_of(str(file))
    file.write_bytes(b"5678")
    touch(file)
    assert state_of(listing.stamp(sampled=True)) == "overwritten"


def test_a_stamp_of_format_1_still_goes_by_size_and_time(tmp_path):
    (file := tmp_path / "weights").write_bytes(b"1234")
    os.utime(file, ns=(0, 10**18))
    saved = json.dumps([str(file), 10**18, "080837273943c643", ""])
    assert state_of(saved) == "present"
    touch(file)
    assert state_of(saved) == "overwritten"
