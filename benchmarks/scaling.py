"""Allreduce time by size between two processes, and the cost model against real steps."""

import argparse
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import linear_regression

import spacy

from measuring import OARLOCK, SPACY, machine, measure
from oarlock.collective.mesh import Membership, Mesh, listen
from oarlock.collective.shared import SharedCollective
from oarlock.collective.tcp import TcpCollective
from oarlock.doctor.timing import allreduce_seconds
from oarlock.train.tensors import named_tensors, trained_pipes

SIZES = (4_000, 600_000, 6_000_000, 60_000_000, 400_000_000)
WORDS = (100, 250, 1000, 2000)
STEPS = 150


def timing_rank(kind: type, rank: int, pipe) -> list[float]:
    server = listen("127.0.0.1")
    pipe.send(server.getsockname())
    addresses = [server.getsockname(), pipe.recv()][:: -1 if rank else 1]
    group = kind(Mesh(server, Membership(rank, addresses, 0, b"benchmark"), 60))
    return [allreduce_seconds(group, size, turns=9) for size in SIZES]


def allreduce_times(kind: type) -> list[float]:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as ranks:
        first, _ = ranks.map(timing_rank, [kind] * 2, (0, 1), multiprocessing.Pipe())
    return first


def step(config: Path, data: Path, words: int, ranks: int) -> tuple[float, float]:
    """The mean tokens and seconds of a step."""
    output = config.parent / f"{words}-{ranks}"
    settings = ["--paths.train", data, "--paths.dev", data, "--corpora.dev.limit", 10]
    settings += ["--training.batcher.size", words, "--training.max_steps", STEPS - 1]
    said = measure(
        *OARLOCK, "train", config, "-o", output, "--workers", ranks, "--ranks", ranks, *settings
    ).output
    tokens = int(re.search(r"steps of ([\d,]+) tokens per rank", said)[1].replace(",", ""))
    seconds = re.findall(r"(?:: training|communicating) ([\d.]+) s", said)
    return tokens * ranks, sum(map(float, seconds)) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="training data with entities")
    data = parser.parse_args().data
    print(machine())
    times = {kind: allreduce_times(kind) for kind in (SharedCollective, TcpCollective)}
    for kind, seconds in times.items():
        listed = ", ".join(
            f"{n / 1e6:g} MB {1000 * s:.2f}" for n, s in zip(SIZES, seconds, strict=True)
        )
        print(f"{kind.name}, ms: {listed}")
    with tempfile.TemporaryDirectory() as scratch:
        config, corpus = Path(scratch, "config.cfg"), Path(scratch, "corpus")
        measure(*SPACY, "init", "config", "-p", "ner", config)
        measure(*OARLOCK, "preprocess", data, "-o", corpus)
        one, two = zip(
            *([step(config, corpus, n, ranks) for ranks in (1, 2)] for n in WORDS), strict=True
        )
        pipes = trained_pipes(spacy.load(Path(scratch, f"{WORDS[0]}-1/model-last")), [])
    size = sum(tensor.weights.nbytes for tensor in named_tensors(pipes).values())
    per_token, fixed = linear_regression(*zip(*one, strict=True))
    allreduce = times[SharedCollective][SIZES.index(6_000_000)] * size / 6e6
    print(
        f"{size / 1e6:.1f} MB; F {1000 * fixed:.1f} ms, c {1000 * per_token:.4f} ms, "
        f"A {1000 * allreduce:.1f} ms"
    )
    for (tokens, alone), (_, together) in zip(one, two, strict=True):
        predicted = fixed + per_token * tokens / 2 + allreduce
        print(
            f"{tokens} tokens, ms: one rank {1000 * alone:.1f}, two {1000 * together:.1f}, "
            f"model {1000 * predicted:.1f}; {alone / together:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
