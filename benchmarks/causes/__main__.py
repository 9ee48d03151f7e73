"""Plants faults in small models, and counts how often explain() names the cause, the batch and the operation.

python -m benchmarks.causes [faults | origins | cost] [--development] [--seeds 2] [--fault NAME]... [--verbose]
"""

import argparse
import logging
import sys

import torch

from benchmarks.causes import cost, faults, origins
from benchmarks.causes.planted import PLANTED

TABLES = {"faults": faults.table, "origins": origins.table, "cost": cost.table}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=TABLES, help="by default, the first two")
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--fault", action="append", choices=[*faults.RIGHT, *PLANTED])
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("gradlens_otel").setLevel(logging.CRITICAL)
    chosen = [options.table] if options.table else ["faults", "origins"]
    passed = [TABLES[name](options) for name in chosen]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
