"""A real cluster of one CPU worker and two GPU workers, whose devices are stand-ins."""

import json
from collections import defaultdict

import dask.dataframe as dd
import pandas
import psutil
import pytest
import spacy
from distributed import Client, get_task_stream

import oarlock
from oarlock.errors import ClusterError
from oarlock.model.device import Gpu
from oarlock.runtime.workers import slots_of
from support import clusters, commands, documents, topics
from support.devices import environment, needs_compiler, stand_in
from support.training import unsupervised


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    devices = {**environment(folder), "CUDA_VISIBLE_DEVICES": "3,5"}
    with (
        clusters.scheduler(folder / "scheduler") as scheduler,
        clusters.workers(scheduler.address, folder / "cpu", "--workers", 1) as cpu,
        clusters.workers(scheduler.address, folder / "gpu", "--gpu", env=devices) as gpu,
        Client(scheduler.address, set_as_default=False) as client,
    ):
        yield client
        links = [
            link for process in cpu.family() + gpu.family() for link in process.net_connections()
        ]
        assert {one.laddr.ip for one in links if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        client.shutdown()
        assert (cpu.process.wait(30), gpu.process.wait(30)) == (0, 0)


@pytest.fixture(scope="module")
def model(ner_config, corpora, tmp_path_factory):
    with unsupervised():
        return oarlock.train(
            ner_config, tmp_path_factory.mktemp("model"), overrides=corpora
        ).model_best


@pytest.mark.slow
@needs_compiler
def test_each_task_runs_in_its_role(mixed, ner_config, annotated, tmp_path, capsys):
    gpus = set(slots_of(mixed, gpu=True))
    visible = mixed.run(
        lambda: __import__("os").environ.get("CUDA_VISIBLE_DEVICES"), workers=list(gpus)
    )
    assert sorted(visible.values()) == ["3", "5"]
    on_gpus = {"gpus": 2, "client": mixed}
    with get_task_stream(mixed) as stream:
        result = oarlock.train(ner_config, tmp_path / "out", **on_gpus)
        scores = oarlock.evaluate(
            result.model_best, annotated["paths.dev"], tmp_path / "m", **on_gpus
        )
    assert scores.scores["ents_f"] == pytest.approx(result.best_score) and result.best_score > 0.8
    found = defaultdict(set)
    for task in stream.data:
        found[task["key"].split("-")[1]].add("GPU" if task["worker"] in gpus else "CPU")
    assert [found[kind] for kind in ("read", "assemble", "scores")] == [{"CPU"}] * 3
    assert [found[kind] for kind in ("rank", "predict")] == [{"GPU"}] * 2
    said = capsys.readouterr().err
    assert "summed over NCCL. GPUs: 2 x Stand-in" in said
    assert "tokens per rank" in said and "communicating" in said


@pytest.mark.slow
@needs_compiler
def test_a_dask_frames_texts_go_to_the_gpu_workers(mixed, model):
    texts = pandas.DataFrame({"text": [doc.text for doc in documents.make(20, seed=3)]})
    lazy = oarlock.annotate(model, dd.from_pandas(texts, 4), gpus=1, client=mixed)
    with get_task_stream(mixed) as stream:
        found = mixed.compute(lazy).result()
    used = {task["worker"] for task in stream.data if "annotate-predict" in str(task["key"])}
    assert used and used <= set(slots_of(mixed, gpu=True))
    expected = [[ent.text for ent in doc.ents] for doc in spacy.load(model).pipe(texts["text"])]
    assert [[ent["text"] for ent in ents] for ents in found["ents"]] == expected


def test_asking_for_gpus_that_are_not_there_fails_with_the_remedy(
    mixed, client, ner_config, tmp_path
):
    soon = {"cluster": {"wait": 0.3}}
    with pytest.raises(ClusterError, match=r"offer 2. Start more with `oarlock worker tcp"):
        oarlock.train(ner_config, tmp_path / "out", gpus=3, client=mixed, **soon)
    with pytest.raises(ClusterError, match="offer 0"):
        oarlock.train(ner_config, tmp_path / "out", gpu_id=0, client=client, **soon)
    with stand_in(tmp_path), pytest.raises(oarlock.InputError, match="this machine's 2 GPU"):
        oarlock.train(ner_config, tmp_path / "out", gpu_id=2)
    nothing = {**environment(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    for command in (
        ["worker", "tcp://127.0.0.1:1", "--gpu"],
        ["train", ner_config, "-o", "out", "-g", 0],
    ):
        assert "nvidia-smi" in commands.oarlock(*command, code=2, env=nothing, cwd=tmp_path).stderr
    assert not (tmp_path / "out").exists()


def test_a_worker_whose_gpu_does_not_work_never_trains_on_its_cpu():
    with pytest.raises(oarlock.InputError, match="carries the GPU resource, but cannot use a GPU"):
        Gpu().activate()


@pytest.mark.slow
@needs_compiler
def test_predicting_waits_for_a_late_gpu_worker_and_survives_its_loss(model, tmp_path):
    devices = {**environment(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    texts = tmp_path / "texts.txt"
    texts.write_text("\n".join(f"Ada sails to Oslo {number}." for number in range(12_000)))
    with (
        clusters.scheduler(tmp_path / "scheduler") as scheduler,
        clusters.workers(scheduler.address, tmp_path / "cpu", "--workers", 1),
        Client(scheduler.address, set_as_default=False) as client,
        commands.background(
            *(*commands.OARLOCK, "annotate", model, texts, "-o", tmp_path / "out"),
            *("--gpus", 1, "--cluster", scheduler.address, "--json"),
            log=tmp_path / "log",
        ) as job,
    ):
        job.wait_for("the cluster's workers offer 0")
        with clusters.workers(scheduler.address, tmp_path / "first", "--gpu", env=devices):
            # The second partition is the first that could prefer a worker.
            job.wait_for("Accelerated in prediction")
            commands.wait_until(lambda: any(client.processing().values()))
        assert job.process.poll() is None
        with clusters.workers(scheduler.address, tmp_path / "second", "--gpu", env=devices):
            assert job.process.wait(120) == 0, job.output
    assert json.loads(job.output.splitlines()[-1])["docs"] == 12_000
    reading = json.loads((tmp_path / "out/_partitions.json").read_text())[1]["partitions"]
    assert len({partition["worker"] for partition in reading}) == 2


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("task", ["ents", "class", "labels"])
def test_a_teacher_trains_and_labels_on_the_gpus_for_a_small_student(mixed, tmp_path, task):
    texts = [{"text": record["text"]} for record in topics.records(task, 50, 2)]
    with get_task_stream(mixed) as stream:
        result = oarlock.run(
            train=topics.save(topics.records(task, 60, 1), tmp_path / "train.jsonl"),
            unlabelled=topics.save(texts, tmp_path / "texts.jsonl"),
            output=tmp_path / "out",
            lang="xx",
            overrides={"training.max_steps": 2} if task == "ents" else None,
            gpus=1,
            client=mixed,
        )
    for kind in ("distil-trial-", "annotate-read-"):
        workers = {task["worker"] for task in stream.data if task["key"].startswith(kind)}
        assert workers and workers <= set(slots_of(mixed, gpu=True))
    assert "transformer" not in (tmp_path / "out/config.cfg").read_text()
    assert result.scores["distillation"]["model_labelled_documents"] == 50


@pytest.mark.slow
@needs_compiler
def test_a_base_model_predicts_on_the_gpus(mixed, model, tmp_path):
    docs = documents.make(30, seed=7)
    for doc in docs:
        doc.ents = [ent for ent in doc.ents if ent.label_ == "PER"]
    (tmp_path / "dev.conll").write_text("Eir B-PER\nwaits O\n")
    data = {"train": documents.save(docs, tmp_path / "people.spacy"), "dev": tmp_path / "dev.conll"}
    with get_task_stream(mixed) as stream:
        few = {"training.max_steps": 2}
        oarlock.run(
            **data, output=tmp_path / "out", base=model, overrides=few, gpus=1, client=mixed
        )
    finding = {task["worker"] for task in stream.data if task["key"].split("-")[1] == "derive"}
    assert finding and finding <= set(slots_of(mixed, gpu=True))


@pytest.mark.slow
@needs_compiler
def test_local_gpus_get_workers_of_their_own(ner_config, annotated, tmp_path):
    train = ["train", ner_config, "-o", tmp_path / "out", "--workers", 1]
    said = commands.oarlock(*train, "--gpus", 2, "--ranks", 1, env=environment(tmp_path)).stderr
    assert "1 spare worker evaluates. GPUs: 1 x Stand-in" in said
    evaluate = ["evaluate", tmp_path / "out/model-best", annotated["paths.dev"], "--json"]
    on_gpus, on_cpus = (
        json.loads(commands.oarlock(*evaluate, "--gpus", count, env=environment(tmp_path)).stdout)
        for count in (2, 0)
    )
    assert on_gpus["counts"] == on_cpus["counts"] != {}


@pytest.mark.slow
def test_the_doctor_describes_each_worker_and_times_an_allreduce(mixed, tmp_path):
    with commands.background(
        *commands.OARLOCK,
        "doctor",
        tmp_path,
        "--cluster",
        mixed.scheduler.address,
        "--json",
        log=tmp_path / "log",
    ) as job:
        code = job.process.wait(120)
    found = json.loads(job.output.splitlines()[-1])
    assert code == (found["faults"] > 0) and job.output.count(f"Writes to {tmp_path}") == 3
    assert sorted(
        len(one["cuda"]["devices"]) for one in found["workers"].values() if one["gpus"]
    ) == [1, 1]
    (timing,) = found["allreduce"]
    assert (timing["role"], timing["collective"]) == ("GPU", "NCCL") and min(
        timing["seconds"].values()
    ) > 0
    assert [path.name for path in tmp_path.iterdir()] == ["log"]
