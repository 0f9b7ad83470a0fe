"""The command line's options. Nothing heavy is imported for them."""

import argparse
import json
import os
import re
import shlex
from typing import Any, NoReturn

from oarlock.errors import InputError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_OVERRIDES = "spaCy's dotted overrides work too, such as --training.max_steps 200."


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"oarlock {version('oarlock')}")
        parser.exit()


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90, 30m or 12h")
    return float(match[1]) * _SECONDS[match[2]]


def _renaming(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW")
    return old, new


def _common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--code", "-c", metavar="FILE", help="Python file with custom spaCy functions"
    )
    _where(parser)


def _gpus(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpus", type=int, metavar="N", help="train and predict on this many GPUs (default: none)")
    add("--gpu-id", "-g", type=int, metavar="ID", help="as in spaCy: on this one GPU")


def _where(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=int, metavar="N", help="most workers to use (default: the cores)"
    )
    parser.add_argument(
        "--cluster", metavar="ADDRESS", help="a Dask scheduler, in place of local workers"
    )
    _json(parser)


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one summary object on stdout")


def _reading(parser: argparse.ArgumentParser, labels: bool = True) -> None:
    add = parser.add_argument_group("reading").add_argument
    add(
        "--format",
        metavar="NAME",
        help="spacy, conllu, columns, jsonl, json, brat, csv, parquet, text or document",
    )
    add("--encoding", metavar="NAME", help="such as cp1251 (default: detected)")
    add(
        "--delimiter",
        metavar="CHAR",
        type=lambda text: text.replace("\\t", "\t"),
        help="between a table's cells",
    )
    add("--text-column", metavar="NAME", help="the column or key that holds the text")
    add("--strict", action="store_true", help="make any problem in the data an error")
    if not labels:
        return
    add("--lang", metavar="CODE", help="the language, where no config gives it (default: en)")
    add(
        "--label-column",
        dest="label_columns",
        action="append",
        metavar="NAME",
        help="the column with the labels; repeat it for columns of 0 and 1",
    )
    add(
        "--label-names",
        type=lambda text: text.split(","),
        metavar="A,B,...",
        help="names for labels that are stored as numbers",
    )
    add("--rename", type=_renaming, action="append", metavar="OLD=NEW", help="rename a label")
    add("--drop-label", dest="drop_labels", action="append", metavar="LABEL", help="remove a label")
    add("--drop-unlabelled", action="store_true", help="leave out records without labels")
    add("--dedupe", action="store_true", help="keep one copy of each text, the most annotated")
    add("--max-tokens", type=int, metavar="N", help="split longer documents, never inside a span")


def _training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training", _OVERRIDES).add_argument
    add("--ranks", type=int, metavar="N", help="shares of each batch (default: as many as pay)")
    add("--batch-scale", type=float, metavar="K", help="multiply the batch size: another recipe")
    add("--keep", type=int, metavar="N", help="trainings that stay in the output (default: 5)")
    add("--restart", action="store_true", help="train afresh, even if a training can be resumed")
    add(
        "--dry-run",
        action="store_true",
        help="check everything and fetch weights, but take no step",
    )
    add("--max-time", type=duration, metavar="TIME", help="save and exit with 75 after this long")
    add(
        "--checkpoint-every",
        type=duration,
        metavar="TIME",
        help="besides at each evaluation (default: 5m)",
    )
    add(
        "--stall-timeout",
        type=duration,
        metavar="TIME",
        help="replace a rank that is still this long (default: 10m)",
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="oarlock", description="From annotation files to a trained, evaluated spaCy model."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )

    run = command("run", "preprocess, train and evaluate, as one Prefect flow")
    run.add_argument("job", nargs="?", metavar="JOB.toml", help="a job file; options override it")
    run.add_argument("--train", nargs="+", metavar="DATA", help="files, folders, globs or a corpus")
    run.add_argument(
        "--dev", nargs="+", metavar="DATA", help="default: a tenth of the training data"
    )
    run.add_argument("--test", nargs="+", metavar="DATA", help="default: score on the dev set")
    run.add_argument("--output", "-o", metavar="DIR", help="for corpora, models and metrics")
    run.add_argument(
        "--config", metavar="CFG", help="a spaCy config (default: one made for the data)"
    )
    run.add_argument("--base", metavar="MODEL", help="a model to fine-tune, in place of a config")

    preprocess = command("preprocess", "turn annotation files into a Parquet corpus")
    preprocess.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs"
    )
    preprocess.add_argument("--output", "-o", required=True, metavar="CORPUS")
    preprocess.add_argument("--config", metavar="CFG", help="use this spaCy config's tokenizer")

    export = command("export", "write a corpus as .spacy, .jsonl or .conllu")
    export.add_argument("data", nargs="+", metavar="CORPUS")
    export.add_argument("--output", "-o", required=True, metavar="FILE")
    export.add_argument(
        "--lang", metavar="CODE", help="for input that is not tokenized (default: en)"
    )
    _json(export)

    train = command("train", "train a spaCy config on several ranks")
    train.add_argument("config", metavar="CFG")
    train.add_argument("--output", "-o", required=True, metavar="DIR")

    evaluate = command("evaluate", "score a model on annotated data")
    evaluate.add_argument("model", metavar="MODEL")
    evaluate.add_argument("data", nargs="+", metavar="DATA")
    evaluate.add_argument("--output", "-o", metavar="metrics.json")
    evaluate.add_argument("--report", metavar="report.html", help="also write a page about it")

    compare = command("compare", "show how model B differs from model A on annotated data")
    compare.add_argument("model_a", metavar="MODEL_A")
    compare.add_argument("model_b", metavar="MODEL_B")
    compare.add_argument("data", nargs="+", metavar="DATA")
    compare.add_argument(
        "--show", type=int, metavar="N", help="worse documents to list (default: 10)"
    )

    annotate = command("annotate", "write a model's predictions as a corpus")
    annotate.add_argument("model", metavar="MODEL")
    annotate.add_argument("inputs", nargs="+", metavar="INPUT")
    annotate.add_argument("--output", "-o", required=True, metavar="CORPUS")

    serve = command("serve", "make a job a Prefect deployment, and run it when asked")
    serve.add_argument("job", metavar="JOB.toml")
    serve.add_argument("--cron", metavar="EXPR", help="also run it on this schedule, in UTC")

    worker = command("worker", "offer this machine's cores or GPUs to a Dask scheduler")
    worker.add_argument("address", metavar="ADDRESS")
    worker.add_argument("--gpu", action="store_true", help="one worker for each GPU, not each core")
    worker.add_argument("--workers", type=int, metavar="N", help="start this many")

    doctor = command("doctor", "check the workers, and time an allreduce between them")
    doctor.add_argument("folders", nargs="*", metavar="FOLDER", help="storage that they must share")
    _where(doctor)

    for working in (run, preprocess, train, evaluate, compare, annotate):
        _common(working)
        if working is not preprocess:
            _gpus(working)
    _reading(run)
    _reading(preprocess)
    _reading(annotate, labels=False)
    _training(run)
    _training(train)
    return parser


def parse(argv: list[str]) -> dict[str, Any]:
    """The options that were given, under the names of the Python functions' arguments."""
    rest, overrides = _split_overrides(argv) if argv[:1] in (["run"], ["train"]) else (argv, {})
    if argv[:1] == ["train"]:
        # As in spaCy, these win over the command line.
        overrides.update(_split_overrides(shlex.split(os.getenv("SPACY_CONFIG_OVERRIDES", "")))[1])
    options = vars(_parser().parse_args(rest))
    if "rename" in options:
        options["rename"] = dict(options["rename"])
    return {**options, "overrides": overrides} if overrides else options


def _split_overrides(argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    """As in spaCy: the value is JSON if it can be, and an override without one is true."""
    rest, overrides = [], {}
    words = list(argv)
    while words:
        word = words.pop(0)
        name, equals, value = word.partition("=")
        if not (name.startswith("--") and "." in name):
            rest.append(word)
            continue
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("--") else "true"
        try:
            parsed = json.loads(value)
        except ValueError:
            parsed = value
        is_path = name.startswith("--paths.") and parsed is not None
        overrides[name[2:].replace("-", "_")] = value if is_path else parsed
    return rest, overrides
