"""Accelerators' peak FLOP/s for dense products: the makers' figures, without their factor of two for sparsity."""

import re

_COLUMNS = ("float32", "tf32", "float16", "bfloat16", "float8")
# In TFLOP/s. The first row whose words are all in the device's name applies.
_PEAKS: dict[str, tuple[float | None, ...]] = {
    "GB200": (None, 1250, 2500, 2500, 5000),
    "GB300": (None, 1250, 2500, 2500, 5000),
    "B200": (None, 1125, 2250, 2250, 4500),
    "B300": (None, 1125, 2250, 2250, 4500),
    "H100 NVL": (60, 417.5, 835, 835, 1671),
    "H200 NVL": (60, 417.5, 835, 835, 1671),
    "H100 PCIE": (51, 378, 756, 756, 1513),
    "H100": (67, 494.5, 989, 989, 1979),
    "H200": (67, 494.5, 989, 989, 1979),
    "GH200": (67, 494.5, 989, 989, 1979),
    "H20": (None, 74, 148, 148, 296),
    "A100": (19.5, 156, 312, 312, None),
    "A10": (31.2, 62.5, 125, 125, None),
    "A6000": (38.7, 77.4, 154.85, 154.85, None),
    "L40S": (91.6, 183, 362, 362, 733),
    "L4": (30.3, 60, 121, 121, 242),
    # These two have no TF32, so they run float32 whatever is allowed.
    "T4": (8.1, 8.1, 65, None, None),
    "V100 PCIE": (14, 14, 112, None, None),
    "V100": (15.7, 15.7, 125, None, None),
    "MI250X": (None, None, 191.5, 191.5, None),  # one of its two dies, which is a device to torch
    "MI300X": (163.4, None, 1300, 1300, 2600),
    "MI325X": (163.4, None, 1300, 1300, 2600),
    "MI355X": (None, None, 2500, 2500, 5000),
}


def peak_flops(device_name: str, precision: str) -> float | None:
    words = set(re.findall("[A-Z0-9]+", device_name.upper()))
    row = next((row for name, row in _PEAKS.items() if words.issuperset(name.split())), None)
    if row is None or "MIG" in words or precision not in _COLUMNS:  # MIG is a slice of a device
        return None
    teraflops = row[_COLUMNS.index(precision)]
    return None if teraflops is None else teraflops * 1e12
