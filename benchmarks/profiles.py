"""The share of a command's working time that matrix products take, by py-spy's samples."""

import linecache
import re
from pathlib import Path

PROFILER = ["py-spy", "record", "--subprocesses", "--nonblocking", "--full-filenames", "-r", "40"]
_FRAME = re.compile(r"\((/[^()]*\.py):(\d+)\)$")
_PRODUCT = re.compile(
    r"\b(best_pieces|_add_to_inputs|_add_to_weights|_product|gemm|dot|attend|linear)\("
    r"|_linear_pointwise\("
)
"""A line that calls one of these is multiplying, if nothing but a kernel runs below it."""
_CALLING = re.compile(r"/accel/shared/kernels\.py|/torch/_ops\.py")
"""These only pass a call on to compiled code."""
_WAITING = re.compile(r"\((/[^()]*/(selectors|threading|queue)\.py):\d+\)$")


def under_profiler(command: list[str], samples: Path) -> list[str]:
    return [*PROFILER, "--format", "raw", "--output", str(samples), "--", *command]


def share_of_products(samples: Path) -> float:
    """Of all processes' samples. A kernel's transforms and its maxout count with its product."""
    products = total = 0
    for line in samples.read_text().splitlines():
        stack, count = line.rsplit(" ", 1)
        frames = [frame for frame in stack.split(";") if not _CALLING.search(frame)]
        if (found := _FRAME.search(frames[-1])) and not _WAITING.search(frames[-1]):
            total += int(count)
            if _PRODUCT.search(linecache.getline(found[1], int(found[2]))):
                products += int(count)
        elif "<frozen" in frames[-1] or "<string>" in frames[-1]:
            total += int(count)
    return products / total
