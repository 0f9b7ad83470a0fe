import pytest

from oarlock import InputError
from oarlock.run.job import read_job
from oarlock_flows.arguments import parse


def test_overrides_are_read_as_spacy_reads_them(monkeypatch):
    monkeypatch.setenv("SPACY_CONFIG_OVERRIDES", "--system.seed 3")
    words = "train c.cfg --paths.train 2024 -o out --training.dropout=0.2 --a.flag --max-time 2h"
    options = parse(words.split())
    assert options["max_time"] == 7200
    assert options["overrides"] == {
        "paths.train": "2024",
        "training.dropout": 0.2,
        "a.flag": True,
        "system.seed": 3,
    }


def test_an_unknown_option_is_bad_usage():
    with pytest.raises(InputError, match="unrecognized arguments: --wrokers"):
        parse(["evaluate", "model", "data", "--wrokers"])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('[data]\ntrain = "https://me:hunter2@example.org/a"', "a URL holds a password"),
        ('[data]\ntrain = "https://example.org/a?X-Amz-Signature=hunter2"', "a URL holds"),
        ('[data]\ntrain = "a"\n[gate]\nmargn = 0.1', "line 5: gate.margn is not a setting"),
        ('[data]\ntrain = "a"\n[gate]\nfloors = {ents_f = 80}', "ents_f is 80. Give one between"),
        ('[data]\ntrain = "a"\n[cluster]\nkind = "slurm"', "line 4: .* needs a number of workers"),
    ],
)
def test_a_mistake_in_a_job_file_is_named_and_a_secret_is_not(tmp_path, lines, message):
    (tmp_path / "job.toml").write_text(f'output = "out"\n{lines}')
    with pytest.raises(InputError, match=message) as caught:
        read_job(str(tmp_path / "job.toml"))
    assert "hunter2" not in str(caught.value)


def test_a_job_files_paths_start_at_the_file(tmp_path):
    lines = ['output = "out"', "[data]", 'train = ["a.csv", "s3://b/c.csv"]', "[overrides]"]
    (tmp_path / "nightly.toml").write_text("\n".join([*lines, "training.max_steps = 5"]))
    job = read_job(str(tmp_path / "nightly.toml"))
    assert (job.name, job.output) == ("nightly", f"{tmp_path}/out")
    assert job.data.train == [f"{tmp_path}/a.csv", "s3://b/c.csv"]
    assert job.overrides == {"training.max_steps": 5}
