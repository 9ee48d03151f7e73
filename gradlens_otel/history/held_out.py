"""The words that mark a metric as held out, in a live run and in a log."""

import re

HELD_OUT = re.compile(r"val|valid(?!ity)\w*|eval\w*|test\w*|dev|holdout|held|heldout|ood")
