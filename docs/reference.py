"""Writes reference.md from the options in `oarlock.spec`."""

from dataclasses import MISSING, Field, fields
from pathlib import Path

from oarlock import spec
from oarlock_flows.arguments import help_of, is_positional, options_of

OPENING = """# Commands and options

<!-- Made by reference.py from pipeline/oarlock/spec.py. Edit those. -->

An option has a flag for the command line, and a name. The name is its keyword in
[Python](running.md#python), its key in a [job file](running.md#the-job-file) and its parameter in a
[deployment](deployment.md#schedules). A time is in seconds, or has a unit as in `30m` or `12h`.

`run` and `train` also take spaCy's dotted overrides, such as `--training.max_steps 200`. Every
command but `serve` and `worker` takes `--json`, which prints its result on stdout.
"""
GROUPS = {
    "Reading files": spec.Texts,
    "Reading labels": spec.Annotations,
    "Training": spec.TrainingOptions,
    "Running spaCy": spec.Pipeline,
    "GPUs": spec.Prediction,
    "Where the work runs": spec.Workers,
    "Debugging": spec.Command,
}
SECTIONS = {
    "gate": spec.Gate,
    "checks": spec.Checks,
    "mlflow": spec.Mlflow,
    "cluster": spec.ClusterOptions,
}


def own_fields(group: type) -> list[Field]:
    return [one for one in fields(group) if one.name in vars(group)["__annotations__"]]


def usage(one: Field) -> str:
    metavar = one.metadata["metavar"]
    if is_positional(one):
        return f"`{metavar}`"
    flags = filter(None, (spec.flag_of(one), one.metadata.get("short")))
    return ", ".join(f"`{f'{flag} {metavar}'.strip()}`" for flag in flags)


def table(options: list[Field], flags: bool = True) -> str:
    rows = ["| Flag " * flags + "| Name | Meaning |", "|---" * (2 + flags) + "|"]
    for one in options:
        is_required = spec.is_required(one) and one.default_factory is MISSING
        meaning = help_of(one) + " Required." * is_required
        meaning += " The flag may be repeated." * one.metadata.get("repeat", False)
        rows.append(f"| {usage(one)} " * flags + f"| `{one.name}` | {meaning} |")
    return "\n".join(rows)


def command(name: str, kind: type[spec.Command]) -> str:
    options = [one for some in options_of(kind).values() for one in some if one.name != "data"]
    options += [one for one in fields(kind) if one.name == "data" and kind is not spec.Job]
    options.sort(key=lambda one: (one.kw_only, one.name == "output" and not one.kw_only))
    groups = [title for title, group in GROUPS.items() if own_fields(group)[0] in options]
    shared = [one for group in GROUPS.values() for one in own_fields(group)]
    links = ", ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in groups)
    own = table([one for one in options if one not in shared])
    job = " `JOB.toml` may come first, and options replace its settings." * (kind is spec.Job)
    return f"### oarlock {name}\n\n{kind.__doc__}{job}\n\n{own}\n\nShared options: {links}.\n"


def page() -> str:
    parts = [OPENING, "## Commands\n"]
    parts += [command(name, kind) for name, kind in spec.COMMANDS.items()]
    parts.append("## Shared options\n")
    parts += [f"### {title}\n\n{table(own_fields(group))}\n" for title, group in GROUPS.items()]
    once = [f"`{one.name}`" for one in fields(spec.Job) if one.metadata.get("per_call")]
    parts.append(
        "## Sections of a job file\n\nThe top of the file takes the names of `run`'s options, "
        f"except {', '.join(once)}.\n`[data]` takes `train`, `dev`, `test`, `unlabelled` and the "
        "options for reading. `[overrides]` takes spaCy's dotted names.\n"
    )
    for name, section in SECTIONS.items():
        parts.append(f"### [{name}]\n\n{section.__doc__}\n\n{table(fields(section), False)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
