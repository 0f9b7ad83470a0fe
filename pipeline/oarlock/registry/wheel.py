"""`oarlock package`: a folder's model as a wheel, which needs spaCy and not Oarlock."""

import ast
import json
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from oarlock import log, spec
from oarlock.errors import InputError, OarlockError
from oarlock.model.code import Code
from oarlock.registry.folder import CODE
from oarlock.registry.history import METRICS, Entry, committed, entries_of, headlines
from oarlock.registry.outcome import package_name
from oarlock.results import PackageResult
from oarlock.storage import owned
from oarlock.storage.fingerprint import META
from oarlock.storage.location import Location, copy_folder

BUILD_SECONDS = 1800
# spaCy's own `--build wheel` would fetch its tools from the network.
_BUILD = "import setuptools.build_meta as backend; backend.build_wheel('dist')"


def package(options: spec.Package) -> PackageResult:
    root = Location.of(options.folder)
    source, papers, entry = _chosen(root)
    code = Code.read(options.code or ((papers / CODE).url if (papers / CODE).exists() else None))
    metrics = (papers / METRICS).read_json() if entry.scores else {}
    with TemporaryDirectory(prefix="oarlock-") as name, log.phase("Packaging the model"):
        scratch = Path(name)
        copy_folder(source, Location.of(model := scratch / "model"))
        meta = _meta(json.loads((model / META).read_bytes()), root, entry, code)
        (model / META).write_text(json.dumps(meta, indent=2))
        (model / "README.md").write_text(_card(meta, entry, metrics), "utf-8")
        (scratch / CODE).write_text(code.source, "utf-8")
        given = ["--code", CODE] * bool(code.source)
        _python(scratch, "-m", "spacy", "package", "model", ".", "--build", "none", *given)
        (project,) = (setup.parent for setup in scratch.glob("*/setup.py"))
        _python(project, "-c", _BUILD)
        (built,) = project.glob("dist/*.whl")
        with owned.replacing(wheel := Location.of(options.output) / built.name) as stream:
            stream.write(built.read_bytes())
    loaded_as = f"{meta['lang']}_{meta['name']}"
    log.info(f'Wrote {wheel}\n  Install it with pip, and load it with spacy.load("{loaded_as}").')
    return PackageResult(str(wheel), loaded_as, meta["version"], headlines(metrics))


def _chosen(root: Location) -> tuple[Location, Location, Entry]:
    """The model's folder, the one that holds its papers, and its entry."""
    stored = committed(root)
    entries = entries_of(root, stored)[::-1]
    if current := stored.get("promoted", {}).get("current"):
        papers = root / "promoted" / current["name"]
        model, digest = papers / "model", current["digest"]
    elif finished := [one for one in stored["trainings"][-1:] if one["state"]["finished"]]:
        papers, best = root / "trainings" / finished[0]["name"], finished[0]["state"]["best"]
        model, digest = papers / best["name"], best["digest"]
    else:
        raise InputError(f"The training in {root} is not finished. Its command resumes it.")
    entry = next(entry for entry in entries if entry.digest == digest)
    if not current:
        log.info(f"No model has been promoted in {root}, so the best one is packaged.")
    if not current and entry.verdict == "rejected":
        log.warning(f"this model did not pass its gate. {entry.message}")
    if entry.scores and not (papers / METRICS).exists():  # As the first release left it.
        (papers / METRICS).write((root / METRICS).read())
    return model, papers, entry


def _meta(meta: dict[str, Any], root: Location, entry: Entry, code: Code) -> dict[str, Any]:
    own = meta.setdefault("oarlock", {})
    if "job" not in own and meta["name"] == "pipeline":
        meta["name"] = package_name(root.name)
    if meta["version"] == "0.0.0":
        meta["version"] = entry.version
    for private in ("output", "seal"):
        own.pop(private, None)
    meta["description"] = (
        meta.get("description") or f"A spaCy pipeline: {', '.join(meta['pipeline'])}."
    )
    meta["requirements"] = sorted({*meta.get("requirements", ()), *_requirements(code)})
    return meta


def _requirements(code: Code) -> set[str]:
    """What the code imports. spaCy adds the packages of the pipeline's components."""
    modules = set[str]()
    for node in ast.walk(ast.parse(code.source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module or "")
    wanted = {name.partition(".")[0] for name in modules} - {*sys.stdlib_module_names, "spacy"}
    providers, found = metadata.packages_distributions() if wanted else {}, set()
    for module in sorted(wanted):
        with suppress(KeyError):
            found.add(
                f"{(name := providers[module][0])}>={metadata.version(name).partition('+')[0]}"
            )
            continue
        log.warning(f"{code.path} imports {module}, which is in no package. The wheel lacks it.")
    return found


def _card(meta: dict[str, Any], entry: Entry, metrics: dict[str, Any]) -> str:
    own, name = meta["oarlock"], f"{meta['lang']}_{meta['name']}"
    lines = [f"# {name} {meta['version']}", "", log.markdown(meta["description"]), ""]
    lines += [
        "```python",
        "import spacy",
        "",
        f'nlp = spacy.load("{name}")',
        "```",
        "",
        "## Scores",
        "",
    ]
    if metrics:
        chose = " That also chose the model, so they are a little optimistic."
        lines += [
            f"On the {entry.scored_on} data, in percent.{chose * (entry.scored_on == 'dev')}",
            "",
        ]
        lines += ["| Score | Value | 95% interval |", "|---|---|---|"]
        rows = [
            (key, value, metrics["intervals"][key]) for key, value in headlines(metrics).items()
        ]
        for table, labels in metrics["intervals"].items():
            for label, ends in labels.items() if isinstance(labels, dict) else ():
                rows.append((f"F of {log.markdown(label)}", metrics[table][label]["f"], ends))
        lines += [
            f"| {key} | {100 * value:.2f} | {100 * a:.2f} to {100 * b:.2f} |"
            for key, value, (a, b) in rows
        ]
    else:
        lines.append("No test scores are on record. `performance` in meta.json has the dev scores.")
    facts = {
        "Trained": entry.date,
        "spaCy": meta["spacy_version"],
        "Prefect flow run": own.get("flow_run_id"),
        **{f"Fingerprint of the {what}": one for what, one in own.get("fingerprints", {}).items()},
        **{f"Labels of {part}": ", ".join(some) for part, some in meta.get("labels", {}).items()},
    }
    lines += ["", "## Origin", ""]
    lines += [f"- {log.markdown(f'{key}: {value}')}" for key, value in facts.items() if value]
    return "\n".join([*lines, ""])


def _python(folder: Path, *arguments: str) -> None:
    """In a process of its own, as it runs the user's code and prints much."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=BUILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OarlockError(
            f"Packaging took over {BUILD_SECONDS} s. Check the disk of TMPDIR."
        ) from None
    log.debug(said := done.stdout + done.stderr)
    if done.returncode:
        cause = re.search(r"\[E\d+\].*", said) or re.search(r".*\Z", said.strip())
        raise InputError(
            f"spaCy cannot package the model: {cause and cause[0]}\n"
            "If it has custom components, give --code. --debug shows more."
        )
