"""The graphs that a run, a search and an audit give Dask, and what a lost worker does to them."""

import re

import pandas
import pytest

import oarlock
from oarlock import spec
from oarlock.preprocess import stage as preprocessing
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.controller import Controller
from support import documents, graphs
from support.marks import slow
from support.training import outcome, unsupervised

RATE = "training.optimizer.learn_rate"
SHORT = {"training.max_steps": 10}


@pytest.fixture(scope="module")
def job(ner_config, annotated, tmp_path_factory):
    """Its test data is in a file that `small_partitions` has surveyed."""
    folder = tmp_path_factory.mktemp("graphs")
    with unsupervised():
        oarlock.export(
            documents.save(documents.make(2000, seed=3), folder / "a.spacy"), folder / "a.jsonl"
        )
    sets = {role: annotated[f"paths.{role}"] for role in ("train", "dev")}
    return {"config": ner_config, "test": folder / "a.jsonl", "overrides": SHORT, **sets}


@pytest.fixture
def small_partitions(monkeypatch):
    """Each pass has about a dozen partitions, as it would with much more data."""
    begin = Controller.__init__

    def with_total(self, total, *others):
        begin(self, total, *others)
        self.twelfth = max(total // 12, 1)

    monkeypatch.setattr(Controller, "__init__", with_total)
    monkeypatch.setattr(Controller, "next_size", lambda self, slots: self.twelfth)
    monkeypatch.setattr(preprocessing, "is_large", lambda source: source.extension == ".jsonl")


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    """What the job gives in one process."""
    output = tmp_path_factory.mktemp("alone")
    with unsupervised():
        return learnt(oarlock.run(output=output, ranks=2, **job))


def learnt(result):
    scores = {name: value for name, value in result.scores.items() if name != "speed"}
    return outcome(result.output), scores


def test_a_runs_tasks_take_the_futures_that_they_depend_on(
    client, job, alone, small_partitions, tmp_path
):
    with graphs.recorded(client) as graph:
        result = oarlock.run(output=tmp_path, client=client, ranks=2, **job)
    assert set(graphs.edges(graph)) >= {
        ("preprocess-survey", "preprocess-read"),
        ("preprocess-read", "preprocess-order"),
        ("preprocess-order", "preprocess-assemble"),
        ("preprocess-assemble", "preprocess-manifest"),
        ("train-assignment", "train-rank"),
        ("evaluate-predict", "evaluate-sum"),
        ("evaluate-sum", "evaluate-scores"),
    }
    assert {key.partition("-")[0] for key in graph} == {"preprocess", "train", "evaluate"}
    assert learnt(result) == alone


@pytest.mark.slow
def test_a_searchs_keys_name_their_trial_and_fold(client, job, tmp_path):
    with graphs.recorded(client) as graph:
        oarlock.tune(output=tmp_path, client=client, tries={RATE: [1e-5, 0.01]}, folds=2, **job)
    named = {found[1] for key in graph if (found := re.match(r"tune-trial-(.*fold\d)", key))}
    assert named == {f"recipe{recipe}-seed0-fold{fold}" for recipe in (0, 1) for fold in (0, 1)}
    edges = graphs.edges(graph)
    assert edges["tune-corpus", "tune-trial"] >= 8
    assert edges["tune-trial", "tune-scores"] == 4
    assert edges["tune-scores", "tune-choice"] == 2


@pytest.mark.slow
def test_an_audits_suspects_come_from_its_trials(client, job, tmp_path):
    given = {"config": job["config"], "overrides": SHORT, "folds": 2, "client": client}
    with graphs.recorded(client) as graph:
        oarlock.audit(job["train"], tmp_path, **given)
    assert set(graphs.edges(graph)) >= {
        ("audit-corpus", "audit-trial"),
        ("audit-trial", "audit-model"),
        ("audit-model", "audit-suspects"),
        ("audit-suspects", "audit-weigh"),
        ("audit-weigh", "audit-merge"),
    }


@pytest.fixture
def losing(tmp_path):
    """Gives the client of two workers, of which one is killed at a task and then replaced."""
    with Cluster(spec.ClusterOptions(workers=2)) as cluster:

        def client(kind, state):
            cluster.client().register_plugin(graphs.Killer(kind, state, tmp_path / "killed"))
            return cluster.client()

        yield client


@pytest.mark.parametrize("state", ["executing", "memory"])
@pytest.mark.parametrize(
    "kind",
    [
        *("preprocess-survey", "preprocess-read", "preprocess-order", "preprocess-assemble"),
        *("preprocess-manifest", "train-rank"),
        *("evaluate-predict", "evaluate-sum", "evaluate-scores"),
    ],
)
@pytest.mark.slow
def test_a_lost_worker_changes_no_result_of_a_run(
    losing, job, alone, small_partitions, tmp_path, kind, state
):
    client = losing(kind, state)
    result = oarlock.run(output=tmp_path / "out", client=client, ranks=2, retries=0, **job)
    assert (tmp_path / "killed").exists()
    assert learnt(result) == alone


@pytest.mark.parametrize(
    ("kind", "state"),
    [slow("tune-trial", "executing"), slow("tune-trial", "memory"), slow("tune-scores", "memory")],
)
def test_a_lost_worker_changes_no_result_of_a_search(losing, job, tmp_path, kind, state):
    given = {"tries": {RATE: [1e-5, 0.01, 0.003]}, "retries": 0, **job}
    with unsupervised():
        expected = oarlock.tune(output=tmp_path / "alone", **given)
    found = oarlock.tune(output=tmp_path / "out", client=losing(kind, state), **given)
    assert (tmp_path / "killed").exists()
    assert (found.verdict, learnt(found)) == (expected.verdict, learnt(expected))


@pytest.mark.parametrize("kind", [slow("audit-suspects"), slow("audit-merge")])
def test_a_lost_worker_changes_no_suspect(losing, job, tmp_path, kind):
    given = {"config": job["config"], "overrides": SHORT, "folds": 2}
    with unsupervised():
        oarlock.audit(job["train"], tmp_path / "alone", **given)
    oarlock.audit(job["train"], tmp_path / "out", client=losing(kind, "executing"), **given)
    assert (tmp_path / "killed").exists()
    found, expected = (pandas.read_csv(tmp_path / one / "suspects.csv") for one in ("out", "alone"))
    assert len(expected) and found.equals(expected)
