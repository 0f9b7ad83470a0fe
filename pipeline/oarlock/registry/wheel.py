"""`oarlock package`: a folder's model as a wheel, which needs spaCy and not Oarlock."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from oarlock import log, spec
from oarlock.errors import InputError, OarlockError
from oarlock.evaluate.evaluation import headlines, markdown_table
from oarlock.model.code import Code
from oarlock.model.config import load_config
from oarlock.registry.history import code_beside, model_in_use
from oarlock.registry.layout import CODE, CONFIG, MODULES, FolderLayout
from oarlock.registry.local_paths import remove_local_paths
from oarlock.registry.migration import metrics_beside, require_state
from oarlock.registry.provenance import package_name
from oarlock.registry.requirements import requirements
from oarlock.registry.state import HistoryEntry
from oarlock.results import PackageResult
from oarlock.storage import commits, owned
from oarlock.storage.fingerprint import META
from oarlock.storage.location import Location, copy_folder

BUILD_SECONDS = 1800
# spaCy's own `--build wheel` would fetch its tools from the network.
_BUILD = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
_FINDER = "find_modules.py"
_FIND_MODULES = f"""\
import sys
from pathlib import Path

sys.path[:0] = map(str, Path(__file__).parent.glob("*/{MODULES}"))
"""
"""A wheel runs this before the user's code, whose modules lie in the model's own folder."""


def package(options: spec.Package) -> PackageResult:
    """Make a wheel of the folder's current model, or else of its best one."""
    layout = FolderLayout(Location.of(options.folder))
    require_state(layout)
    with _lease_on(layout.root):
        return _package(layout, options)


@contextmanager
def _lease_on(root: Location) -> Iterator[None]:
    """Keep runs from replacing or deleting the model. A read-only folder has no lease to take."""
    with ExitStack() as stack:
        if not root.is_local or os.access((root / commits.STATE).path, os.W_OK):
            try:
                stack.enter_context(commits.writing(root, commits.RUN))
            except commits.LeaseHeld:
                raise commits.LeaseHeld(
                    f"Another command is writing {root}. Package its model when that has ended."
                ) from None
        yield


def _package(layout: FolderLayout, options: spec.Package) -> PackageResult:
    source, entry = model_in_use(layout)
    if entry.verdict in ("rejected", "waiting"):
        raise _not_promoted(layout, entry)
    code = Code.read(options.code) if options.code else code_beside(source)
    metrics = metrics_beside(layout, source.parent).read_json() if entry.scores else {}
    with TemporaryDirectory(prefix="oarlock-") as name, log.phase("Packaging the model"):
        scratch = Path(name)
        copy_folder(source, Location.of(model := scratch / "model"))
        remove_local_paths(model)
        meta = _meta(json.loads((model / META).read_bytes()), layout.root, entry)
        needed = requirements(load_config(model / CONFIG), code)
        meta["requirements"] = sorted({*meta.get("requirements", ()), *needed})
        (model / META).write_text(json.dumps(meta, indent=2))
        (model / "README.md").write_text(_card(meta, entry, metrics), "utf-8")
        code.store(Location.of(scratch / CODE), Location.of(model / MODULES))
        (scratch / _FINDER).write_text(_FIND_MODULES, "utf-8")
        files = [_FINDER, CODE] if code.modules else [CODE]
        given = ["--code", ",".join(files)] if code.source else []
        _python(scratch, "-m", "spacy", "package", "model", ".", "--build", "none", *given)
        (project,) = (setup.parent for setup in scratch.glob("*/setup.py"))
        _python(project, "-c", _BUILD)
        (built,) = project.glob("dist/*.whl")
        with owned.replacing(wheel := Location.of(options.output) / built.name) as stream:
            stream.write(built.read_bytes())
    loaded_as = f"{meta['lang']}_{meta['name']}"
    log.info(f'Wrote {wheel}\n  Install it with pip, and load it with spacy.load("{loaded_as}").')
    return PackageResult(str(wheel), loaded_as, meta["version"], headlines(metrics))


def _not_promoted(layout: FolderLayout, entry: HistoryEntry) -> InputError:
    if entry.verdict == "waiting":
        return InputError(
            f"Version {entry.version} waits for approval. Run `oarlock promote {layout.root} "
            f"{entry.version}` first."
        )
    return InputError(
        f"{layout.root} has no current model, and its best one did not pass its gate. "
        f"{entry.message}\nRun the job again with better data, or with a gate that it can pass."
    )


def _meta(meta: dict[str, Any], root: Location, entry: HistoryEntry) -> dict[str, Any]:
    own = meta.setdefault("oarlock", {})
    if "job" not in own and meta["name"] == "pipeline":
        meta["name"] = package_name(root.name)
    if not re.fullmatch(r"\w*[^\W_]", meta["name"], re.ASCII):
        meta["name"] = package_name(meta["name"])
    # spaCy puts the language in front, and cannot package a name that has it already.
    meta["name"] = re.sub(f"^({re.escape(meta['lang'])}_)+", "", meta["name"])
    if meta["version"] == "0.0.0":
        meta["version"] = entry.version
    for private in ("output", "seal"):
        own.pop(private, None)
    meta["description"] = (
        meta.get("description") or f"A spaCy pipeline: {', '.join(meta['pipeline'])}."
    )
    return meta


def _card(meta: dict[str, Any], entry: HistoryEntry, metrics: dict[str, Any]) -> str:
    """Return spaCy's model card, with the run's scores in place of the training's dev scores."""
    from spacy.cli.package import generate_readme

    own = meta["oarlock"]
    if metrics:
        source = f"These scores are on the {entry.scored_on} data, in percent."
        if entry.scored_on == "dev":
            source += " That also chose the model, so they are a little optimistic."
        notes = [source, markdown_table(metrics, metrics["intervals"])]
    else:
        notes = ["No test scores are on record. `performance` in meta.json has the dev scores."]
    origin = {
        "Trained": entry.date,
        "Prefect flow run": own.get("flow_run_id"),
        **{f"Fingerprint of the {what}": one for what, one in own.get("fingerprints", {}).items()},
    }
    listed = [f"- {log.markdown(f'{key}: {value}')}" for key, value in origin.items() if value]
    # spaCy puts each label between backticks, which the label's own must not end.
    labels = {
        component: [" ".join(label.replace("`", "'").split()) for label in own_labels]
        for component, own_labels in meta.get("labels", {}).items()
    }
    shown = {
        "description": log.markdown(meta["description"]),
        "labels": labels,
        "performance": headlines(metrics),
        "notes": "\n\n".join([*notes, "### Origin", "\n".join(listed)]),
    }
    return generate_readme(meta | shown) + "\n"


def _python(folder: Path, *arguments: str) -> None:
    """Run Python in a process of its own, because it runs the user's code and prints much."""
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
