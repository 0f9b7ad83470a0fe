"""What a run adds to a model's `meta.json`: its name, version and scores, and where it is from."""

import json
import re
from typing import Any

from oarlock.registry.folder import OutputFolder
from oarlock.storage.fingerprint import META, fingerprint, stamp

PROVENANCE_VERSION = 1


def package_name(job: str) -> str:
    """Return a job's name in the form that a Python package can have."""
    return re.sub(r"[^a-z0-9]+", "_", job.lower()).strip("_") or "pipeline"


def stamp_best(folder: OutputFolder, job: str, metrics: dict[str, Any]) -> None:
    """Stamp the best model. A name or a version that the user's own code has set stays."""
    training, entry, layout = folder.training, folder.entry, folder.layout
    meta = json.loads((layout.best / META).read())
    own = meta.setdefault("oarlock", {})
    if meta.get("name") == package_name(own.get("job", "")):
        meta["name"] = package_name(job)
    if meta.get("version") == "0.0.0":
        # A training may give the very weights of an earlier one, and a model has one version.
        meta["version"] = folder.state.entries_with(entry.digest)[0].version
    entry.version = meta["version"]
    # In an identity, data and code have names such as "the train data". Settings have their own.
    data = {name: one for name, one in training.identity.items() if name.startswith("the ")}
    settings = {name: one for name, one in training.identity.items() if name not in data}
    code = data.pop("the code")
    own.update(
        version=PROVENANCE_VERSION,
        job=job,
        output=str(layout.root),
        date=entry.date,
        flow_run_id=entry.flow_run,
        scored_on=entry.scored_on,
        scores=entry.scores,
        intervals={name: metrics["intervals"][name] for name in entry.scores},
        fingerprints={
            "data": fingerprint(data),
            "config": fingerprint(settings, training.limits),
            "code": code,
        },
    )
    for model in (folder.place_of(training) / training.best["name"], layout.best):
        stamp(model, meta)
