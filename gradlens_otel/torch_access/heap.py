"""Finds objects that the user has made, and has not passed."""

import gc
from typing import Any


def instances(kind: type) -> list[Any]:
    """Every live object of a class. It scans the heap, so it is for once, not for each step."""
    kinds = [kind]
    for known in kinds:
        kinds += known.__subclasses__()
    # The search for referrers takes longer with each class, and a framework brings a thousand modules.
    objects, wanted = gc.get_referrers(*kinds) if len(kinds) < 50 else gc.get_objects(), set(map(id, kinds))
    return [found for found in objects if id(type(found)) in wanted]
