"""A week of nightly runs, and the stages inside a user's flow, against a real Prefect server."""

import json
import sys

import httpx
import pytest

from support import commands, nights
from support.commands import OARLOCK, background, run, wait_until
from support.jobs import PREFECT, answers, prefect_server, write_job
from support.training import FAULTS, weights

pytestmark = pytest.mark.slow
NIGHT = """
import json, sys
from prefect.deployments import run_deployment

done = run_deployment("oarlock/week", parameters=json.loads(sys.argv[1]), poll_interval=0.5)
result = done.state.result(raise_on_failure=False)
summary = result if isinstance(result, dict) else vars(result.result)
state = done.state
print(json.dumps([str(done.id), state.name, state.type.value, state.message, summary]))
"""
OWN_FLOW = """
import sys
from prefect import flow
from oarlock_flows.stages import annotate, audit, evaluate, preprocess, train

@flow
def own(config, data, dev):
    corpus = preprocess(data, "corpus", config=config, reading={"dedupe": True})["corpus"]
    model = train(config, "trained", train=corpus)["model_best"]
    assert annotate(model, dev, "found.csv", reading={"strict": True})["docs"] == 40
    assert audit(dev, "audit", config=config, folds=2)["docs"] == 40
    return evaluate(model, dev)["scores"]["ents_f"]

print(own(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with prefect_server(tmp_path_factory.mktemp("server") / "log") as started:
        yield started


def test_a_week(server, ner_config, annotated, tmp_path):
    keys = {"data": nights.begin(tmp_path), "gate": nights.GATE, "cluster": {"workers": 1}}
    keys["checks"] = {"new_labels": "warn"}
    keys.update(name="week", code=FAULTS, overrides={"training.max_steps": 50})
    job, out = write_job(tmp_path / "job.toml", ner_config, annotated, **keys), tmp_path / "out"

    def history():
        return json.loads(commands.oarlock("history", out, "--json").stdout)["trainings"]

    def events():
        wanted = {"filter": {"event": {"prefix": ["oarlock."]}, "order": "ASC"}}
        found = httpx.post(f"{server.api}/events/filter", json=wanted).json()["events"]
        return [one["event"].removeprefix("oarlock.model.") for one in found]

    def night(state, kind, verdicts, **parameters):
        said = run(sys.executable, "-c", NIGHT, json.dumps(parameters), env=server.env).stdout
        run_id, *found, message, summary = json.loads(said.splitlines()[-1])
        assert found == [state, kind] and "ents_f" in message, message
        assert (summary["outcome"], summary["last_step"]) == (state, 50)
        assert [one["verdict"] for one in history()] == verdicts
        nights.assert_reports_match(out)
        return run_id, message

    with background(*OARLOCK, "serve", job, log=tmp_path / "serve", env=server.env) as serving:
        wait_until(lambda: answers(f"{server.api}/deployments/name/oarlock-audit/week"))
        first, _ = night("Promoted", "COMPLETED", told := ["promoted"])
        meta = json.loads((out / "model-current/meta.json").read_text())
        assert (meta["name"], meta["oarlock"]["flow_run_id"]) == ("week", first)
        oldest = weights(out / "model-current")
        part = {"data": {"lang": None}, "gate": {"margin": 0.1}, "overrides": {"system.seed": 0}}
        night("Unchanged", "COMPLETED", told, **part)
        nights.add(tmp_path, "more", 2)
        night("Promoted", "COMPLETED", told := [*told, "promoted"])
        nights.add(tmp_path, "misspelt", 3, "PERSON", 600)
        rejected, message = night("Rejected", "FAILED", told := [*told, "rejected"])
        assert "shown to be worse" in message
        assert "misspelt.jsonl. It looks like PER" in server.log({"id": rejected})
        night("Unchanged", "FAILED", told)
        assert "Traceback" not in serving.output

        slow = {"training.before_update": {"@callbacks": "pause", "seconds": 1}}
        given = f"overrides={json.dumps(slow)}"
        run(*PREFECT, "deployment", "run", "oarlock/week", "-p", given, env=server.env)
        wait_until(lambda: not (out / "metrics.json").exists())
        run(*PREFECT, "flow-run", "cancel", server.runs("week")[-1]["id"], env=server.env)
        wait_until(lambda: server.runs("week")[-1]["state_type"] == "CANCELLED")
        wait_until(lambda: all(one["end_time"] for one in server.find("flow_runs")))
        wait_until(lambda: all(one["end_time"] for one in server.find("task_runs")), 30)
        assert [name for name, _ in server.stages(server.runs("week")[-1])] == [
            "preprocess",
            "train",
        ]
        nights.assert_reports_match(out)

        assert "rolled back" in commands.oarlock("rollback", out).stdout
        night("Unchanged", "COMPLETED", ["promoted", "rolled back", "rejected", "unfinished"])
        assert weights(out / "model-current") == oldest
    assert wait_until(lambda: events()[2:] and events()) == ["promoted", "promoted", "rejected"]


def test_the_stages_work_inside_a_users_flow(server, ner_config, annotated, tmp_path):
    (tmp_path / "own.py").write_text(OWN_FLOW)
    done = run(
        sys.executable, "own.py", ner_config, *annotated.values(), env=server.env, cwd=tmp_path
    )
    assert float(done.stdout.split()[-1]) > 0.7
    runs = server.find("flow_runs", sort="START_TIME_ASC")[-5:]
    assert all(one["parent_task_run_id"] and one["state_type"] == "COMPLETED" for one in runs)
    assert "Best dev score" in server.log(runs[1])
    made = {one["flow_run_id"] for one in server.find("artifacts") if one["type"] == "markdown"}
    assert runs[-1]["id"] in made
