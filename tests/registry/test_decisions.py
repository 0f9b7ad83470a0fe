"""Checks that stop a night, failed runs, the gate's limits, and promotion by hand."""

import getpass
import json

import pytest

import oarlock
from oarlock import GateFailed, InputError, spec
from oarlock.corpus.manifest import Corpus
from oarlock.evaluate import speed
from oarlock.registry.changes import inputs_of
from oarlock.registry.decisions import rollback
from oarlock.registry.history import history
from oarlock.registry.wheel import package
from oarlock.storage.location import Location
from support import topics
from support.training import weights

pytestmark = pytest.mark.usefixtures("in_process")
NAMES = dict(zip("ABCD", ["INGRED", "TOOL", "TIME", "PLACE"], strict=True))


class Job:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        (folder / "data").mkdir()
        test = topics.relabelled(topics.records("class", 80, 99), NAMES)
        for number, record in enumerate(test):
            record["channel"] = "mail" if number % 4 else "phone"
            if number % 8 == 0:
                record["label"] = ["TIME"]
        self.test = topics.save(test, folder / "test.jsonl")
        self.add(1)

    def add(self, seed, **names):
        records = topics.relabelled(topics.records("class", 120, seed), NAMES | names)
        return topics.save(records, self.folder / f"data/{seed}.jsonl")

    def run(self, gate=(), **options):
        sets = {"train": self.folder / "data", "test": self.test, "output": self.out}
        gate = None if gate is None else {"margin": 0.3, "min_documents": 10, **dict(gate)}
        small = {"components.textcat.model.length": 4096}
        return oarlock.run(**sets, lang="xx", gate=gate, **{"overrides": small, **options})

    def rows(self, *keys):
        rows = history(spec.History(self.out)).trainings
        return [tuple(row[key] for key in keys or ("version", "verdict")) for row in rows]

    def current(self):
        return json.loads((self.out / "model-current/meta.json").read_text())["version"]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_a_bad_export_stops_each_night_and_uses_up_no_version(job):
    job.run()
    bad = job.add(2, A="INGREDIENT")
    bad.write_text(bad.read_text()[:2000])
    for _ in range(2):
        with pytest.raises(InputError) as caught:
            job.run()
    said = str(caught.value)
    assert f"INGREDIENT is new, in {bad}. It looks like INGRED" in said
    assert f"records of {bad} are rejected" in said
    job.test.rename(job.folder / "away")
    with pytest.raises(InputError, match="does not exist"):
        job.run()
    (job.folder / "away").rename(job.test)
    job.add(2)
    assert job.run().version == "2.0.0"
    assert job.rows() == [("1.0.0", "promoted"), *[(None, "failed")] * 3, ("2.0.0", "promoted")]
    assert job.rows("message")[1] == (said,)
    assert "test.jsonl does not exist" in "\n".join(history(spec.History(job.out)).lines())


def test_a_lost_label_stops_a_gated_job_unless_it_is_meant(job):
    job.run()
    job.add(1, D=None)
    with pytest.raises(InputError, match=r"gone from the train data: PLACE.*changed: .*1\.jsonl"):
        job.run()
    assert job.run(gate=None).outcome == "Completed"


@pytest.mark.slow
def test_an_unlike_new_label_stops_only_a_job_that_says_so(job):
    job.run()
    job.add(2, A="NOISE")
    with pytest.raises(InputError, match="NOISE is new"):
        job.run(checks={"new_labels": "fail"})
    with pytest.raises(GateFailed):
        job.run({"floors": {"cats_score": 1}})
    job.add(2)  # Only a rejected model has had the label, so it is not lost.
    assert job.run().outcome == "Promoted"


@pytest.mark.slow
def test_an_annotators_rejections_and_an_unchanged_file_pass_the_checks(job):
    with (job.folder / "data/1.jsonl").open("a") as file:
        file.write('{"text": "no", "answer": "ignore"}\n' * 20)
    job.run()
    with (job.folder / "data/1.jsonl").open("a") as file:
        file.write("{broken\n" * 5)
    job.add(2)
    job.run(checks={"max_rejected": 0.1})
    job.add(3)
    assert job.run().version == "3.0.0"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"checks": {"new_label": "fail"}}, "checks.new_label is not a setting. Choose from new_"),
        ({"checks": {"lost_labels": "stop"}}, "'fail' or 'warn'"),
        ({"by": ["chanel"]}, "Did you mean channel"),
        ({"gate": {"slice_floors": {"channel=fax": 0.5}}}, "They have 'mail', 'phone'"),
        ({"gate": {"slice_floors": {"channel": 0.5}}}, "COLUMN=VALUE"),
    ],
)
def test_a_misspelling_is_found_before_training(job, options, said):
    with pytest.raises(InputError, match=said):
        job.run(**options)
    assert not (job.out / "trainings").exists()


def test_the_gate_has_floors_for_slices_and_limits_on_size_and_speed(job, monkeypatch):
    monkeypatch.setattr(speed, "MOST_ROUNDS", 2)
    assert job.run({"slice_floors": {"channel=mail": 0.65}, "max_megabytes": 5}).gate["passed"]
    job.add(2)
    for gate, said in [
        ({"slice_floors": {"channel=phone": 0.85}}, "macro F for channel=phone 0.* is below"),
        ({"max_megabytes": 0.001}, "over the limit of 0.001"),
        ({"min_speed": 1000}, "words a second in plain spaCy.*is below its floor of 1000"),
    ]:
        with pytest.raises(GateFailed, match=said):
            job.run(gate)
    assert job.run({"min_speed": 0.001}).outcome == "Promoted"


def test_a_model_that_passes_waits_for_its_approval(job, tmp_path):
    manual = {"approval": "manual"}
    assert (job.run(manual).outcome, job.rows()) == ("Waiting", [("1.0.0", "waiting")])
    assert not (job.out / "model-current").exists()
    assert "waits for `oarlock promote" in job.run(manual).message
    with pytest.raises(InputError, match="waits for approval"):
        package(spec.Package(job.out, tmp_path / "dist"))
    job.add(2)
    assert job.run(manual).outcome == "Waiting"
    assert oarlock.promote(job.out, 1).action == "promoted"
    assert job.current() == "1.0.0" and (job.out / "report-current.html").exists()
    oarlock.promote(job.out, "v2")
    again = job.run(manual)
    assert (again.outcome, again.current) == ("Unchanged", "2.0.0")
    assert f"Version 2.0.0 was promoted by {getpass.getuser()}, on 20" in again.message
    job.add(3)
    assert "against the current model" in job.run(manual).message
    assert job.current() == "2.0.0"


@pytest.mark.slow
def test_promote_undoes_a_rollback_and_takes_any_kept_version(job):
    for seed in (1, 2, 3):
        job.add(seed)
        job.run()
    newest = weights(job.out / "model-current")
    rollback(spec.Rollback(job.out))
    oarlock.promote(job.out, "3.0.0")
    assert weights(job.out / "model-current") == newest
    assert [one["action"] for one in job.rows("decisions")[2][0]] == ["rolled back", "promoted"]
    assert job.run().message.startswith("There is no new model. The current one stays")
    assert oarlock.promote(job.out, 3).action is None
    oarlock.promote(job.out, 1)
    assert job.run({"margin": 0.4}).current == job.current() == "1.0.0"
    assert job.rows("verdict", "current") == [
        ("promoted", True),
        ("promoted", False),
        ("rolled back", False),
    ]
    job.add(4)
    assert job.run(keep=1).outcome == "Promoted"
    before = job.rows()
    with pytest.raises(InputError, match=r"no version 9\. Choose from 1\.0\.0, 4\.0\.0"):
        oarlock.promote(job.out, 9)
    with pytest.raises(InputError, match="have been deleted"):
        oarlock.promote(job.out, 2)
    assert job.rows() == before


def test_a_rejected_model_that_is_promoted_by_hand_stands(job):
    with pytest.raises(GateFailed):
        job.run(strict_gate := {"floors": {"cats_score": 1}})
    oarlock.promote(job.out, 1)
    assert job.run(strict_gate).current == "1.0.0"


def test_a_training_that_gives_the_current_weights_again_is_not_a_second_current_version(job):
    job.run()
    second = job.add(2)
    job.run()
    rows = [json.loads(line) for line in second.read_text().splitlines()]
    topics.save([{**row, "spans": []} for row in rows], second)
    again = job.run()
    assert (again.outcome, len(job.rows())) == ("Unchanged", 3)
    assert "stays, version 2.0.0" in again.message
    assert rollback(spec.Rollback(job.out)).version == "2.0.0"
    assert oarlock.promote(job.out, "2").current == job.current() == "2.0.0"
    assert job.rows("current") == [(False,), (True,), (False,)]


def test_labels_are_counted_where_only_some_files_give_entities_as_spans(tmp_path):
    (tmp_path / "a.conll").write_text("Bo B-PER\nrows O\n\n" * 3)
    topics.save([{"text": "Edda rows", "spans": [[0, 4, "PER"]]}], tmp_path / "b.jsonl")
    files = [str(tmp_path / name) for name in ("a.conll", "b.jsonl")]
    corpus = Corpus.open(Location.of(oarlock.preprocess(files, tmp_path / "corpus").corpus))
    assert inputs_of({"train": files}, {"train": corpus}, {}).sets["train"]["labels"] == {"PER": 4}


def test_a_training_that_gives_the_weights_of_an_earlier_model_has_its_version(job):
    job.run(None, keep=1)
    second = job.add(2)
    job.run(None, keep=1)
    second.unlink()
    assert job.run(None, keep=1).version == "1.0.0"
    assert json.loads((job.out / "model-best/meta.json").read_text())["version"] == "1.0.0"
    assert job.rows("training", "version") == [
        ("0001", "1.0.0"),
        ("0002", "2.0.0"),
        ("0003", "1.0.0"),
    ]
