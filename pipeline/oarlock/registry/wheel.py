"""`oarlock package`: a folder's model as a wheel, which needs spaCy and not Oarlock."""

import ast
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from oarlock import log, spec
from oarlock.errors import InputError, OarlockError
from oarlock.evaluate.evaluation import headlines, markdown_table
from oarlock.model.code import Code
from oarlock.registry.layout import CODE, FolderLayout
from oarlock.registry.migration import metrics_beside, require_state
from oarlock.registry.provenance import package_name
from oarlock.registry.state import HistoryEntry
from oarlock.results import PackageResult
from oarlock.storage import owned
from oarlock.storage.fingerprint import META
from oarlock.storage.location import Location, copy_folder

BUILD_SECONDS = 1800
# spaCy's own `--build wheel` would fetch its tools from the network.
_BUILD = "import setuptools.build_meta as backend; backend.build_wheel('dist')"


def package(options: spec.Package) -> PackageResult:
    """Make a wheel of the folder's current model, or else of its best one."""
    layout = FolderLayout(Location.of(options.folder))
    source, entry = _chosen(layout)
    kept_code = source.parent / CODE
    code = Code.read(options.code or (kept_code.url if kept_code.exists() else None))
    metrics = metrics_beside(layout, source.parent).read_json() if entry.scores else {}
    with TemporaryDirectory(prefix="oarlock-") as name, log.phase("Packaging the model"):
        scratch = Path(name)
        copy_folder(source, Location.of(model := scratch / "model"))
        meta = _meta(json.loads((model / META).read_bytes()), layout.root, entry, code)
        (model / META).write_text(json.dumps(meta, indent=2))
        (model / "README.md").write_text(_card(meta, entry, metrics), "utf-8")
        (scratch / CODE).write_text(code.source, "utf-8")
        given = ["--code", CODE] if code.source else []
        _python(scratch, "-m", "spacy", "package", "model", ".", "--build", "none", *given)
        (project,) = (setup.parent for setup in scratch.glob("*/setup.py"))
        _python(project, "-c", _BUILD)
        (built,) = project.glob("dist/*.whl")
        with owned.replacing(wheel := Location.of(options.output) / built.name) as stream:
            stream.write(built.read_bytes())
    loaded_as = f"{meta['lang']}_{meta['name']}"
    log.info(f'Wrote {wheel}\n  Install it with pip, and load it with spacy.load("{loaded_as}").')
    return PackageResult(str(wheel), loaded_as, meta["version"], headlines(metrics))


def _chosen(layout: FolderLayout) -> tuple[Location, HistoryEntry]:
    """Return the model to package, whose code and scores lie beside it, and its entry."""
    state = require_state(layout)
    if current := state.promotions.current:
        return layout.promoted_model(current.name), state.entries_with(current.digest)[-1]
    training = state.training
    if not (training and training.state.finished):
        raise InputError(f"The training in {layout.root} is not finished. Its command resumes it.")
    log.info(f"No model has been promoted in {layout.root}, so the best one is packaged.")
    entry = state.entries_with(training.best["digest"])[-1]
    if entry.verdict == "rejected":
        log.warning(f"this model did not pass its gate. {entry.message}")
    return layout.training(training.name) / training.best["name"], entry


def _meta(meta: dict[str, Any], root: Location, entry: HistoryEntry, code: Code) -> dict[str, Any]:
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
    """Return the packages that the code imports. spaCy adds those of the components."""
    modules = set[str]()
    for node in ast.walk(ast.parse(code.source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module or "")
    wanted = {name.partition(".")[0] for name in modules} - {*sys.stdlib_module_names, "spacy"}
    providers, found = metadata.packages_distributions() if wanted else {}, set()
    for module in sorted(wanted):
        if module in providers:
            name = providers[module][0]
            found.add(f"{name}>={metadata.version(name).partition('+')[0]}")
        else:
            log.warning(
                f"{code.path} imports {module}, which is in no package. The wheel lacks it."
            )
    return found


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
