"""A folder's history in MLflow: a run for each row, and a version for each promoted model.

Nothing here remembers what was sent. Each call asks the server what it has and sends the rest, so
any run makes up for an outage.
"""

import os
from collections.abc import Iterable
from datetime import datetime
from importlib import metadata
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from oarlock import log
from oarlock.errors import InputError, describe
from oarlock.registry.history import code_beside, rows_of
from oarlock.registry.layout import CONFIG, REPORTS, TRIALS, FolderLayout
from oarlock.registry.migration import read_state
from oarlock.registry.state import FolderState, PromotedModel
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location, copy_folder

ALIAS = "champion"
_MAIN = "custom_functions.py"
_KEY, _SENT, _DIGEST = "oarlock.key", "oarlock.sent", "oarlock.digest"
"""The tags that name a run, that say in which state it was last sent whole, and name a model."""
_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT": "300",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}
"""MLflow's own defaults wait for minutes in silence. The user's environment overrides these."""


def check_installed() -> None:
    """Refuse a job with `[mlflow]` before it trains, if there is no MLflow to tell."""
    if not find_spec("mlflow"):
        raise InputError("[mlflow] needs Oarlock's extra `mlflow`. Install it.")


def track(layout: FolderLayout) -> None:
    """Bring the folder's MLflow server up to date, if it has one. A fault is only a warning."""
    state = read_state(layout)
    if not (state and state.mlflow):
        return
    server = Location(state.mlflow["uri"])
    os.environ.update({**_SETTINGS, **os.environ, "MLFLOW_DISABLE_TELEMETRY": "true"})
    try:
        with log.phase(f"Reporting to MLflow at {server}"):
            _Tracker(layout, state, **state.mlflow).update()
    except Exception as error:
        log.debug(log.traceback_of(error))
        cause = describe(error).partition("\n")[0][:300]
        log.warning(f"MLflow at {server} is not up to date ({cause}). The next run catches up.")


class _Tracker:
    """One experiment, and the registered model of the same name."""

    def __init__(self, layout: FolderLayout, state: FolderState, uri: str, name: str) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import ViewType

        self._layout, self._state, self._name = layout, state, name
        self._client = client = MlflowClient(uri, uri)
        known = client.get_experiment_by_name(name)
        self._experiment = known.experiment_id if known else client.create_experiment(name)
        self._runs: dict[str | None, Any] = {}
        token = None
        while True:
            page = client.search_runs(
                [self._experiment], run_view_type=ViewType.ALL, page_token=token
            )
            self._runs.update({run.data.tags.get(_KEY): run for run in page})
            if not (token := page.token):
                break

    def update(self) -> None:
        """Send the rows that are new or have changed, and then the promoted models."""
        runs: dict[str, tuple[dict[str, Any], Any]] = {}
        for number, (entry, row) in enumerate(rows_of(self._layout, self._state)):
            if entry.verdict != "unfinished":
                run = self._send_row(row, number)
                if entry is self._state.entry_for(entry.digest):
                    runs[row["digest"]] = row, run
        promotions = self._state.promotions
        if promotions.current:
            versions = self._versions()
            for model in promotions.models:
                if model.digest not in versions:
                    versions[model.digest] = self._register(model, *runs[model.digest])
            for digest in versions.keys() & runs.keys():
                self._describe(versions[digest], runs[digest][0])
            current = versions[promotions.current.digest].version
            self._client.set_registered_model_alias(self._name, ALIAS, current)

    def _send_row(self, row: dict[str, Any], number: int) -> str:
        """Make or update a row's run, and return its id."""
        key = fingerprint(row["date"], row["training"], row["digest"] or number)
        tags = {
            "oarlock.version": row["version"] or "",
            "oarlock.verdict": row["verdict"],
            "oarlock.current": str(row["current"]).lower(),
            "oarlock.output": str(self._layout.root),
            "oarlock.flow_run": row["flow_run"] or "",
            "mlflow.note.content": log.markdown(_why(row)),
        }
        place = self._place_of(row)
        trials = (place / TRIALS).read_json() if place and (place / TRIALS).exists() else []
        run = self._run(key, row["version"] or row["verdict"], row["date"])
        run_id, sent = run.info.run_id, fingerprint(tags, row["scores"], trials)
        if _is_sent(run, sent):
            return run_id
        scores = {f"{row['scored_on']}_{name}": value for name, value in row["scores"].items()}
        self._log(run, _curves(self._state, row), _settings_in(place), tags, scores)
        for name in (CONFIG, *REPORTS) if place else ():
            if place and (place / name).exists():
                self._client.log_text(run_id, _text_of(place / name), name)
        for at, trial in enumerate(trials):
            child = self._run(fingerprint(key, at, trial), trial["name"], row["date"], run_id)
            if not _is_sent(child, key):
                curve = [("dev_score", score, step) for step, score in trial["curve"]]
                self._log(child, curve, trial["settings"], {"oarlock.status": trial["status"]})
                self._finish(child.info.run_id, trial["status"].startswith("failed"), key)
        self._finish(run_id, row["verdict"] == "failed", sent)
        return run_id

    def _place_of(self, row: dict[str, Any]) -> Location | None:
        """Return the folder that has a row's config and reports, if one is kept."""
        if training := self._state.training_with(row["digest"]):
            return self._layout.training(training.name)
        promoted = (one for one in self._state.promotions.models if one.digest == row["digest"])
        return next((self._layout.promotion(model.name) for model in promoted), None)

    def _run(self, key: str, name: str, date: str | None, parent: str | None = None) -> Any:
        if key in self._runs:
            return self._runs[key]
        began = int(1000 * datetime.fromisoformat(date).timestamp()) if date else None
        tags = {_KEY: key, **({"mlflow.parentRunId": parent} if parent else {})}
        return self._client.create_run(self._experiment, began, tags, name[:200])

    def _log(
        self,
        run: Any,
        curves: Iterable[tuple[str, float, int]],
        settings: dict[str, Any],
        tags: dict[str, str],
        scores: dict[str, float] | None = None,
    ) -> None:
        """A curve's points have the run's own time, so that sending them again adds none."""
        from mlflow.entities import Metric, Param, RunTag

        began, now = run.info.start_time, int(1000 * datetime.now().timestamp())
        metrics = [Metric(name, value, began, step) for name, value, step in curves]
        metrics += [
            Metric(name, value, now, 0)
            for name, value in (scores or {}).items()
            if run.data.metrics.get(name) != value
        ]
        named = {name.replace("@", ""): str(value)[:500] for name, value in settings.items()}
        self._client.log_batch(
            run.info.run_id,
            metrics,
            [Param(name, value) for name, value in named.items() if name not in run.data.params],
            [RunTag(name, value) for name, value in tags.items()],
        )

    def _finish(self, run_id: str, has_failed: bool, sent: str) -> None:
        self._client.set_terminated(run_id, "FAILED" if has_failed else "FINISHED")
        self._client.set_tag(run_id, _SENT, sent)

    def _versions(self) -> dict[str, Any]:
        """Return the registered model's versions by their digests. The model is made if need be."""
        from mlflow import MlflowException

        try:
            self._client.create_registered_model(self._name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        quote = '"' if "'" in self._name else "'"
        found = self._client.search_model_versions(f"name = {quote}{self._name}{quote}")
        return {version.tags[_DIGEST]: version for version in found if _DIGEST in version.tags}

    def _register(self, model: PromotedModel, row: dict[str, Any], run_id: str) -> Any:
        with TemporaryDirectory(prefix="oarlock-") as scratch:
            _save_in_spacy_flavour(self._layout.promoted_model(model.name), Path(scratch))
            self._client.log_artifacts(run_id, scratch, "model")
        source = f"{self._client.get_run(run_id).info.artifact_uri}/model"
        tags = {_DIGEST: model.digest, "oarlock.version": row["version"]}
        return self._client.create_model_version(self._name, source, run_id, tags)

    def _describe(self, version: Any, row: dict[str, Any]) -> None:
        if version.description != (why := log.markdown(_why(row))):
            self._client.set_model_version_tag(
                self._name, version.version, "oarlock.verdict", row["verdict"]
            )
            self._client.update_model_version(self._name, version.version, why)


def _is_sent(run: Any, sent: str) -> bool:
    """A run that someone has deleted in MLflow stays deleted."""
    return run.data.tags.get(_SENT) == sent or run.info.lifecycle_stage == "deleted"


def _why(row: dict[str, Any]) -> str:
    said = [f"{row['verdict'].capitalize()}.", row["message"]]
    return " ".join([*said, *(decision["message"] for decision in row["decisions"])])[:4000]


def _curves(state: FolderState, row: dict[str, Any]) -> Iterable[tuple[str, float, int]]:
    training = state.training_with(row["digest"])
    for one in training.state.evaluations if training else ():
        scores = ((f"dev_{name}", value) for name, value in one["scores"].items())
        losses = ((f"loss_{name}", value) for name, value in one["losses"].items())
        for name, value in chain([("dev_score", one["score"])], scores, losses):
            if value is not None:
                yield name, value, one["step"]


def _settings_in(place: Location | None) -> dict[str, Any]:
    from oarlock.model.config import leaves, parse_config

    if not (place and (place / CONFIG).exists()):
        return {}
    return dict(leaves(dict(parse_config(_text_of(place / CONFIG)))))


def _text_of(file: Location) -> str:
    from oarlock.model.config import without_secrets

    text = file.read().decode()
    return without_secrets(text) if file.name == CONFIG else text


def _save_in_spacy_flavour(model: Location, folder: Path) -> None:
    """Lay a model out as `mlflow.spacy.save_model` does, which would have to load it first."""
    from mlflow import pyfunc
    from mlflow.models import Model

    from oarlock.model.config import load_config
    from oarlock.registry.requirements import requirements

    data, needed = "model.spacy", folder / "requirements.txt"
    copy_folder(model, Location.of(folder / data))
    config, code = load_config(folder / data / CONFIG), code_beside(model)
    code.store(Location.of(folder / "code" / _MAIN), Location.of(folder / "code"))
    code_folder, version = "code" if code.source else None, metadata.version("spacy")
    described = Model().add_flavor("spacy", spacy_version=version, data=data, code=code_folder)
    factories = {block.get("factory") for block in config["components"].values()}
    if factories & {"textcat", "textcat_multilabel"}:
        pyfunc.add_to_model(described, "mlflow.spacy", data=data, code=code_folder)
    described.save(str(folder / "MLmodel"))
    packages = {f"spacy=={version}", *requirements(config, code)}
    if "transformer" in factories:
        packages.add("spacy-transformers")
    needed.write_text("".join(f"{package}\n" for package in sorted(packages)))
