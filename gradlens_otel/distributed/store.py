"""A connection of our own to the key-value store that torch.distributed's ranks share."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed

dist: Any = torch.distributed  # which leaves its stores out of its typed names

TIMEOUT = timedelta(seconds=2)


def connect() -> Any:
    """None if there is no store. On the job's own connection, our calls would queue behind its waits."""
    if not dist.is_available():
        return None
    if dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if not isinstance(store, dist.TCPStore):
            return store  # a file, which has no connections
        host, port = store.host, store.port
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    else:
        return None
    return dist.TCPStore(host, port, is_master=False, timeout=TIMEOUT, wait_for_workers=False)
