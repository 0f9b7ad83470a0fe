"""Searches: their trials, their choice, and what they leave."""

import html
import json
import math
import re
import signal
from types import SimpleNamespace

import pandas
import pytest
import spacy

import oarlock
from oarlock import InputError, spec
from oarlock.tune import choice, stage
from support import clusters, commands, topics
from support.commands import OARLOCK, background, run, wait_until
from support.jobs import PREFECT, answers, prefect_server, write_job
from support.training import FAULTS, outcome, weights

RATE = "training.optimizer.learn_rate"


@pytest.fixture
def tune(in_process, ner_config, corpora, tmp_path):
    """One trial at a time, in this process."""
    sets = {role: corpora[f"paths.{role}"] for role in ("train", "dev")}

    def call(**options):
        given = {"config": ner_config, "overrides": {"training.max_steps": 10}, **sets, **options}
        result = oarlock.tune(output=tmp_path / "out", workers=1, **given)
        return result, pandas.read_csv(tmp_path / "out/trials.csv", keep_default_na=False)

    return call


def test_the_best_mean_wins_a_failure_is_reported_and_a_wider_search_reuses(tune, tmp_path, capsys):
    result, table = tune(tries={RATE: [1e-5, 0.01, "<b>fast</b>"]}, seeds=2)
    assert result.settings == {RATE: 0.01} and "is beyond seed noise" in result.verdict
    assert table["seed"].tolist() == [0, 1] * 3 and table["steps"].tolist() == [10] * 4 + [0] * 2
    assert [status[:6] for status in table["status"]] == ["finish"] * 4 + ["failed"] * 2
    best = table[2:4].astype({"score": float}).sort_values("score").iloc[-1]
    assert result.best_score == best["score"] == pytest.approx(result.scores["ents_f"])
    assert weights(result.model_best) == weights(f"{best['folder']}/model-best")
    assert spacy.load(result.model_best).config["system"]["seed"] == best["seed"]
    page = (tmp_path / "out/report.html").read_text()
    assert result.verdict in html.unescape(page) and "<b>fast" not in page
    assert re.search(
        r"scores [\d.]+ on \d+ documents, [\d.]+ on \d+ documents, .* on 120 doc", page
    )
    capsys.readouterr()
    wider, table = tune(tries={RATE: [1e-5, 0.01, 1e-4]}, seeds=2)
    assert set(re.findall(r"learn_rate=(\S+) .*: dev", capsys.readouterr().err)) == {"0.0001"}
    assert wider.best_score == result.best_score and not wider.reused
    assert tune(tries={RATE: [1e-5, 0.01, 1e-4]}, seeds=2)[0].unchanged


def test_folds_part_the_training_data_and_the_winner_learns_all_of_it(tune, tmp_path):
    result, table = tune(tries={RATE: [1e-5, 0.01]}, folds=2)
    assert table["fold"].tolist() == [0, 1] * 2 and result.settings == {RATE: 0.01}
    parts = [
        set(pandas.read_parquet(one)["line"]) for one in tmp_path.glob("out/trials/*/corpus-*")
    ]
    assert any(len(one | other) == len(one) + len(other) == 120 for one in parts for other in parts)
    assert result.best_score == pytest.approx(result.scores["ents_f"])


@pytest.mark.slow
def test_a_budget_stops_weak_recipes_at_fixed_steps(tune):
    overrides = {"training.max_steps": 12, "training.eval_frequency": 1}
    for _ in range(2):
        result, table = tune(
            tries={RATE: [1e-6, 0.01, 1e-5, 0.005]}, budget="1h", overrides=overrides
        )
        assert table["steps"].tolist() == [5, 12, 5, 12]
        assert table["status"].tolist() == ["stopped early", "finished"] * 2
    assert result.reused


def test_a_budget_is_not_spent_on_checking_recipes_whose_turn_never_comes(tune, monkeypatch):
    from oarlock.tune import planner, runner

    def counted(self, trial, corpora):
        checked.append(trial)
        return placed(self, trial, corpora)

    # The clock runs out once three recipes have been checked.
    checked, placed = [], planner.Planner._placed
    monkeypatch.setattr(planner.Planner, "_placed", counted)
    clock = SimpleNamespace(monotonic=lambda: math.inf if len(checked) > 2 else 0)
    monkeypatch.setattr(runner, "time", clock)
    result, table = tune(
        tries={RATE: [0.01 + n / 1000 for n in range(50)]}, budget="1h", no_curve=True
    )
    assert len(checked) == 3 and result.best_score > 0
    assert table["status"].tolist() == ["finished"] * 3 + ["not started"] * 47


def test_the_model_comes_before_the_learning_curve_whose_trials_have_names(tune, tmp_path, capsys):
    tune(tries={RATE: [0.01]}, no_curve=True)
    assert len(list(tmp_path.glob("out/trials/*/*/model-best"))) == 1
    capsys.readouterr()
    tune(tries={RATE: [0.01]})
    said = capsys.readouterr().err
    assert said.index("out/model-best") < said.index("learn_rate=0.01 on 25% of the data (seed 0)")
    assert len(list(tmp_path.glob("out/trials/*/*-percent/model-best"))) == 2


def test_the_default_recipe_outlasts_a_round_that_it_loses():
    recipes = [[SimpleNamespace(is_due=False, settings=one)] for one in ({}, *[{RATE: 1}] * 3)]
    assert stage._survivors(recipes, [0, 1, 2, 3], [3, 1, 2, 0]) == [3, 1, 0]


def test_the_default_is_among_the_recipes_of_a_task(tune, capsys):
    with pytest.raises(FileNotFoundError, match="trials"):
        tune(dry_run=True)
    assert re.search(r"4 recipes, in 4 trials:\n  default\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("tries", "message"),
    [
        ({"dropout": [1]}, "needs a config's setting"),
        ({"training.dropuot": [1, 2]}, "mean training.dropout"),
    ],
)
def test_a_search_that_cannot_work_is_refused(tune, tries, message):
    with pytest.raises(InputError, match=message):
        tune(tries=tries)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([0.8], [0.7], "One seed cannot tell"),
        ([0.80, 0.73, 0.76], [0.72, 0.79, 0.74], "within seed noise"),
        ([0.80, 0.81, 0.80], [0.72, 0.73, 0.74], "is beyond seed noise"),
        ([0.802, 0.802], [0.8, 0.8], "within seed noise and the dev set's luck"),
    ],
)
def test_a_lead_is_weighed_against_the_seeds(first, second, words):
    groups = [
        [SimpleNamespace(score=s, settings={}, fold=None) for s in one] for one in (first, second)
    ]
    assert words in choice.verdict(groups, "ents_f", dev_error=0.002)


@pytest.mark.slow
def test_a_lead_of_a_few_documents_is_luck_though_every_seed_agrees(in_process, tmp_path):
    sets = {
        role: topics.save(topics.records("class", docs, seed), tmp_path / f"{role}.jsonl")
        for role, docs, seed in (("train", 200, 1), ("dev", 100, 2))
    }
    tries = {"components.textcat.model.length": [1 << 13, 1 << 14]}
    result = oarlock.tune(output=tmp_path / "out", lang="xx", tries=tries, seeds=2, **sets)
    lead, margin = map(float, re.findall(r"([\d.]+) points", result.verdict))
    assert 0 < lead < margin and "(macro F)" in result.verdict and "is within" in result.verdict


def test_values_to_try_are_json_or_text():
    parse = spec.Tune.__dataclass_fields__["tries"].metadata["parse"]
    assert parse("a.b=[1,2],[3]") == ("a.b", [[1, 2], [3]])
    assert parse("a.b=org/one,0.5,true") == ("a.b", ["org/one", 0.5, True])


@pytest.mark.slow
def test_workers_change_no_score_and_a_killed_search_goes_on(ner_config, annotated, tmp_path):
    job = write_job(tmp_path / "job.toml", ner_config, annotated, tune={"seeds": 2})
    command = ["tune", job, "--try", f"{RATE}=0.003,0.01", "--json"]
    with background(*OARLOCK, *command, "--workers", 2, log=tmp_path / "log") as killed:
        killed.wait_for("dev score")
        killed.process.kill()
        wait_until(lambda: not killed.family(), 30)
    again = commands.oarlock(*command, "--workers", 2)
    assert len(re.findall(r"seed \d\): dev score", again.stderr)) < 6
    alone = commands.oarlock(*command, "--workers", 1, "-o", tmp_path / "alone")
    scores = [pandas.read_csv(tmp_path / name / "trials.csv")["score"] for name in ("out", "alone")]
    assert scores[0].equals(scores[1]) and outcome(tmp_path / "out") == outcome(tmp_path / "alone")
    assert json.loads(alone.stdout)["verdict"] == json.loads(again.stdout)["verdict"]


@pytest.mark.slow
def test_a_deployment_tunes_on_a_cluster_that_loses_a_worker(ner_config, annotated, tmp_path):
    with (
        prefect_server(tmp_path / "server") as server,
        clusters.scheduler(tmp_path / "s") as scheduler,
        clusters.workers(scheduler.address, tmp_path / "w1", "--workers", 1),
        clusters.workers(scheduler.address, tmp_path / "w2", "--workers", 1) as lost,
    ):
        pause = {"training.before_update": {"@callbacks": "pause", "seconds": 0.1}}
        keys = {"cluster": {"address": scheduler.address}, "code": FAULTS, "overrides": pause}
        job = write_job(tmp_path / "job.toml", ner_config, annotated, **keys)
        with background(*OARLOCK, "serve", job, log=tmp_path / "serve", env=server.env):
            wait_until(lambda: answers(f"{server.api}/deployments/name/oarlock-annotate/tiny"))
            tries = f"tries={json.dumps({RATE: [1e-5, 0.01, 1e-4]})}"
            run(*PREFECT, "deployment", "run", "oarlock-tune/tiny", "-p", tries, env=server.env)
            wait_until(
                lambda: len(list(tmp_path.glob("out/stages/tuned/trials/*/*/model-last"))) > 1
            )
            lost.signal_all(signal.SIGKILL)
            wait_until(lambda: server.runs("tiny")[0]["end_time"], 300)
            (flow_run,) = server.runs("tiny")
            assert flow_run["state_type"] == "COMPLETED" and "Going on from" in server.log(flow_run)
    table = pandas.read_csv(tmp_path / "out/stages/tuned/trials.csv")
    assert set(table["status"]) == {"finished"} and table["score"].idxmax() == 1
