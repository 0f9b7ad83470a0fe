"""The command line's flags, made from the spec. Nothing heavy is imported for them."""

import argparse
import json
import os
import shlex
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Any, NoReturn, get_args

from oarlock import spec
from oarlock.errors import InputError

_GROUPS = {
    spec.Command: "options",
    spec.Annotations: "reading",
    spec.Workers: "where the work runs",
    spec.Prediction: "running spaCy",
    spec.TrainingOptions: "training",
}
_OVERRIDES = "spaCy's dotted overrides work too, such as --training.max_steps 200."
_OVERRIDDEN = {name for name, kind in spec.COMMANDS.items() if hasattr(kind, "overrides")}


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


def options_of(kind: type[spec.Command]) -> dict[str, list[Field]]:
    """Return a command's options under the titles of their groups. A job's data has flags too."""
    grouped: dict[str, list[Field]] = {title: [] for title in _GROUPS.values()}
    every = fields(spec.Data) + fields(kind) if issubclass(kind, spec.Job) else fields(kind)
    for one in sorted(every, key=lambda one: (one in fields(spec.Command), one.kw_only)):
        titles = (title for group, title in _GROUPS.items() if one in fields(group))
        grouped[next(titles, "options")].append(one)
    return {title: options for title, options in grouped.items() if options}


def is_positional(one: Field) -> bool:
    """Say whether the command line takes this option without a flag."""
    return not one.kw_only and "flag" not in one.metadata


def help_of(one: Field) -> str:
    """Return an option's description, with its default if that is a number."""
    if type(one.default) not in (int, float):
        return one.metadata["description"]
    unit = " s" if one.metadata["metavar"] == "TIME" else ""
    return f"{one.metadata['description']} Default: {one.default:g}{unit}."


def _add(add_argument: Callable[..., Any], one: Field, is_job: bool) -> None:
    about, types = one.metadata, get_args(one.type) or (one.type,)
    settings: dict[str, Any] = {"help": help_of(one).replace("%", "%%")}
    if bool in types:
        settings["action"] = "store_true"
    else:
        parse = about.get("parse") or next((kind for kind in (int, float) if kind in types), str)
        settings.update(metavar=about["metavar"], type=_explaining(parse))
    if list[str] in types:
        settings["nargs"] = "*" if one.default == () else "+"
    if about.get("repeat"):
        settings.update(action="append", help=f"{settings['help']} May be repeated.")
    if is_positional(one):
        add_argument(one.name, **settings)
    elif flag := spec.flag_of(one):
        required = spec.is_required(one) and not is_job  # A job file may give it.
        flags = filter(None, (flag, about.get("short")))
        add_argument(*flags, dest=one.name, required=required, **settings)


def _explaining(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Have a parser raise the one kind of error whose cause argparse shows."""

    def parsed(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse if parse in (int, float, str) else parsed


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="oarlock",
        description="Train and evaluate spaCy models, on one machine or a cluster.",
        epilog="Start with: oarlock run --train FILE --output DIR",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, kind in spec.COMMANDS.items():
        epilog = _OVERRIDES if name in _OVERRIDDEN else None
        own = commands.add_parser(name, help=kind.__doc__, description=kind.__doc__, epilog=epilog)
        if issubclass(kind, spec.Job):
            about = "A job file. Options replace its settings."
            own.add_argument("job", nargs="?", metavar="JOB.toml", help=about)
        for title, options in options_of(kind).items():
            group = own if title == "options" else own.add_argument_group(title)
            for one in options:
                _add(group.add_argument, one, issubclass(kind, spec.Job))
        if kind not in (spec.Serve, spec.Worker):
            own.add_argument("--json", action="store_true", help="Print the result as JSON.")
    return parser


def parse(argv: list[str]) -> dict[str, Any]:
    """Return the options that were given, under the names of the Python functions' arguments."""
    command = argv[0] if argv else None
    rest, overrides = _split_overrides(argv) if command in _OVERRIDDEN else (argv, {})
    if command == "train":
        # As in spaCy, these win over the command line.
        overrides.update(_split_overrides(shlex.split(os.getenv("SPACY_CONFIG_OVERRIDES", "")))[1])
    options = vars(_parser().parse_args(rest))
    for name in options.keys() & {"rename", "tries"}:
        options[name] = dict(options[name])
    return {**options, "overrides": overrides} if overrides else options


def _split_overrides(argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the other words, and the dotted overrides among them.

    As in spaCy, a value is JSON if it can be, and an override without one is true.
    """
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
