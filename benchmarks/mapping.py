"""`oarlock.map` with one and two workers, beside `datasets.map`.

Needs `pip install datasets "tokenizers<1"`. Both get the same table in memory and function on
Arrow batches, and both write their result to disk. Times include the start of any workers.
"""

import os
import random
import tempfile
import time
from collections.abc import Callable
from statistics import median

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy
import pyarrow as pa
from tokenizers import Tokenizer

import oarlock
from measuring import machine

REPEATS = 3
WIDTH = 256


def sort_rows(batch: pa.RecordBatch | pa.Table) -> pa.Table:
    values = pa.chunked_array(batch["x"]).combine_chunks().flatten().to_numpy().reshape(-1, WIDTH)
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(numpy.sort(values).ravel(), WIDTH)})


def tokenizing() -> Callable:
    tokenizer = Tokenizer.from_pretrained("google-bert/bert-base-uncased")

    def tokenize(batch: pa.RecordBatch | pa.Table) -> pa.Table:
        encoded = tokenizer.encode_batch(batch["text"].to_pylist())
        return pa.table({"ids": pa.array([one.ids for one in encoded], pa.list_(pa.int32()))})

    return tokenize


def compare(name: str, function: Callable, table: pa.Table) -> None:
    dataset = datasets.Dataset(table).with_format("arrow")

    def theirs(processes: int | None) -> Callable[[str], object]:
        return lambda folder: dataset.map(
            function,
            batched=True,
            num_proc=processes,
            remove_columns=table.column_names,
            cache_file_name=f"{folder}/out.arrow",
            load_from_cache_file=False,
        )

    contenders = {
        "workers=1": lambda folder: oarlock.map(function, table, folder, workers=1),
        "workers=2": lambda folder: oarlock.map(function, table, folder, workers=2),
        "datasets": theirs(None),
        "datasets, num_proc=2": theirs(2),
    }
    times: dict[str, list[float]] = {label: [] for label in contenders}
    for _ in range(REPEATS):
        for label, call in contenders.items():
            # With num_proc, datasets turns the tokenizer's threads off for the whole process.
            os.putenv("TOKENIZERS_PARALLELISM", "true")
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                call(folder)
                times[label].append(time.perf_counter() - start)
    print(f"{name}: " + "; ".join(f"{k} {1000 * median(v):.0f} ms" for k, v in times.items()))


def main() -> None:
    datasets.disable_progress_bars()
    print(f"{machine()}; medians of {REPEATS}")
    for rows in (1000, 10_000, 100_000):
        values = numpy.random.default_rng(0).random(rows * WIDTH, dtype="float32")
        table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, WIDTH)})
        compare(f"np.sort, {rows:,} rows", sort_rows, table)
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 7))) for _ in range(5000)]
    texts = [" ".join(draw.choices(words, k=40)) for _ in range(30_000)]
    compare("tokenizer, 30,000 texts", tokenizing(), pa.table({"text": texts}))


if __name__ == "__main__":
    main()
