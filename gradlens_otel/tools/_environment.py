"""A summary of the machine and the software, for a bug report or a run's notes."""

import platform
from typing import Any

import numpy as np
import psutil
import torch

from gradlens_otel._version import __version__


def environment() -> dict[str, Any]:
    """Versions, processor, memory and GPUs, as plain values. Asking about GPUs initialises CUDA."""
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "gradlens_otel": __version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "cudnn": torch.backends.cudnn.version(),
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [
            {
                "name": gpu.name,
                "capability": f"{gpu.major}.{gpu.minor}",
                "memory_bytes": gpu.total_memory,
                "multiprocessors": gpu.multi_processor_count,
            }
            for gpu in gpus
        ],
    }
