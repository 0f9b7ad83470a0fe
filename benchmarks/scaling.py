"""The formula for a step's time beside real steps, and the rows of steps and allreduces."""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import linear_regression, median

import numpy
import spacy

from measuring import OARLOCK, Measurement, Row, machine, measure
from oarlock.collective.connections import Connections, Membership, listen
from oarlock.collective.shared import SharedCollective
from oarlock.collective.tcp import TcpCollective
from oarlock.doctor import allreduce_seconds
from oarlock.patches.tensors import named_tensors, trained_pipes
from tasks import TASKS

SIZES = (4_000, 6_000_000, 400_000_000)
WORDS = (100, 250, 1000, 2000)
STEPS = 150
TURNS = 9


def timing_rank(kind: type, size: int, rank: int, pipe) -> float:
    server = listen("127.0.0.1")
    pipe.send(server.getsockname())
    addresses = [server.getsockname(), pipe.recv()][:: -1 if rank else 1]
    group = kind(Connections(server, Membership(rank, addresses, 0, b"benchmark"), 60))
    return allreduce_seconds(group, size, TURNS)


def allreduce(kind: type, size: int, _: Path | None = None) -> Measurement:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as ranks:
        first, _other = ranks.map(partial(timing_rank, kind, size), (0, 1), multiprocessing.Pipe())
    return Measurement(first)


def step(
    config: Path, data: Path, words: int, ranks: int, output: Path, steps: int = STEPS
) -> tuple[float, float]:
    """The mean tokens and seconds of a step."""
    settings = ["--paths.train", data, "--paths.dev", data, "--corpora.dev.limit", 10]
    settings += ["--training.batcher.size", words, "--training.max_steps", steps - 1]
    said = measure(
        *OARLOCK, "train", config, "-o", output, "--workers", ranks, "--ranks", ranks, *settings
    ).output
    tokens = int(re.search(r"had ([\d,]+) tokens per rank", said)[1].replace(",", ""))
    seconds = re.findall(r"(?:: training|communicating) ([\d.]+) s", said)
    return tokens * ranks, sum(map(float, seconds)) / steps


def gloo_rank(store: Path, size: int, rank: int) -> float:
    import torch
    import torch.distributed as group

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    group.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    vector, times = torch.empty(size // 4), []
    for _ in range(TURNS):
        vector.fill_(rank + 1)
        group.barrier()
        began = time.perf_counter()
        group.all_reduce(vector)
        times.append(time.perf_counter() - began)
        assert (vector == 3).all()
    group.destroy_process_group()
    return median(times)


def gloo(size: int, folder: Path) -> Measurement:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as ranks:
        return Measurement(next(ranks.map(partial(gloo_rank, folder / "store", size), (0, 1))))


def step_rows(data: Path, work: Path) -> Iterator[Row]:
    ready = TASKS["bc5cdr"].prepare(data, work)
    config, corpus = ready / "config.cfg", ready / "corpus/train"

    def apart(folder: Path) -> Measurement:
        """What two cores allow: half of the words on each, with nothing to sum or wait for."""
        with ThreadPoolExecutor(2) as jobs:
            both = jobs.map(partial(step, config, corpus, 1000, 1), (folder / "a", folder / "b"))
        return Measurement(max(seconds for _, seconds in both))

    yield Row(
        "A step of 2,000 words",
        {
            "1 rank": lambda folder: Measurement(step(config, corpus, 2000, 1, folder)[1]),
            "2 ranks": lambda folder: Measurement(step(config, corpus, 2000, 2, folder)[1]),
            "2 separate jobs of 1,000 words": apart,
        },
    )


def allreduce_rows(data: Path, work: Path) -> Iterator[Row]:
    if not find_spec("torch"):
        print("\nThe allreduce is left out, because PyTorch is not installed.")
        return
    kinds = {
        "Gloo": gloo,
        "Oarlock over TCP": partial(allreduce, TcpCollective),
        "Oarlock over shared memory": partial(allreduce, SharedCollective),
        "a rank's sum and copy alone": in_memory,
    }
    for size in SIZES:
        sides = {name: partial(kind, size) for name, kind in kinds.items()}
        yield Row(f"Allreduce of {size / 1e6:g} MB", sides)


def in_memory(size: int, _: Path) -> Measurement:
    """What memory allows: a rank adds its half of two vectors, and copies the whole sum."""
    own, other, total = numpy.ones((3, size // 4), "float32")
    half = len(own) // 2

    def once() -> None:
        numpy.add(own[:half], other[:half], out=total[:half])
        own[:] = total

    seconds = median(timeit.repeat(once, number=1, repeat=TURNS))
    return Measurement(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds bc5cdr")
    data = parser.parse_args().data
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        ready = TASKS["bc5cdr"].prepare(data, Path(scratch))
        timed = partial(step, ready / "config.cfg", ready / "corpus/train")
        pairs = [[timed(n, r, Path(scratch, f"{n}-{r}")) for r in (1, 2)] for n in WORDS]
        one, two = zip(*pairs, strict=True)
        pipes = trained_pipes(spacy.load(Path(scratch, f"{WORDS[0]}-1/model-last")), [])
    size = sum(tensor.weights.nbytes for tensor in named_tensors(pipes).values())
    per_token, fixed = linear_regression(*zip(*one, strict=True))
    summing = allreduce(SharedCollective, size).seconds
    print(
        f"{size / 1e6:.1f} MB; F {1000 * fixed:.1f} ms, c {1000 * per_token:.4f} ms, "
        f"A {1000 * summing:.1f} ms"
    )
    for (tokens, alone), (_, together) in zip(one, two, strict=True):
        predicted = fixed + per_token * tokens / 2 + summing
        print(
            f"{tokens} tokens, ms: one rank {1000 * alone:.1f}, two {1000 * together:.1f}, "
            f"model {1000 * predicted:.1f}; {alone / together:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
