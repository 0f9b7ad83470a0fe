"""Every way of giving an option is made from the spec."""

import inspect
import runpy
from dataclasses import fields
from pathlib import Path

import pytest

import oarlock
from oarlock import InputError, spec
from oarlock.run.job import make_job
from oarlock.spec import NOT_PARAMETERS
from oarlock_flows import flows, stages
from oarlock_flows.arguments import is_positional, options_of, parse

ROOT = Path(__file__).parents[1]
TYPED = {
    "N": ("3", 3),
    "ID": ("1", 1),
    "P": ("0.5", 0.5),
    "COLUMN": ("a", ["a"]),
    "K": ("2.5", 2.5),
    "TOOL": ("doccano", "doccano"),
    "TYPE": ("bf16", "bf16"),
    "TIME": ("2m", 120),
    "CHAR": ("\\t", "\t"),
    "A,B,...": ("a,b", ["a", "b"]),
    "KEY=V1,V2": ("a.b=1,x", {"a.b": [1, "x"]}),
    "OLD=NEW": ("a=b", {"a": "b"}),
}
FLAGS = [
    pytest.param(name, one, id=f"{name} {one.name}")
    for name, kind in spec.COMMANDS.items()
    for options in options_of(kind).values()
    for one in options
    if spec.flag_of(one) and not spec.is_required(one) and not is_positional(one)
]


def required(name):
    words = [name]
    for one in (one for some in options_of(spec.COMMANDS[name]).values() for one in some):
        if spec.is_required(one) and spec.flag_of(one):
            words += ["/x"] if is_positional(one) else [spec.flag_of(one), "/x"]
    return words


@pytest.mark.parametrize(("name", "one"), FLAGS)
def test_each_flag_reaches_its_commands_options(name, one):
    text, expected = TYPED.get(one.metadata["metavar"], ("/y", "/y"))
    is_switch = one.type is bool
    needed = ["--unlabelled", "/x"] if one.name == "teacher" else []
    given = parse([*required(name), *needed, spec.flag_of(one), *[text] * (not is_switch)])
    del given["command"]
    is_job = issubclass(kind := spec.COMMANDS[name], spec.Job)
    options = make_job(None, given, kind) if is_job else spec.checked(kind, given)
    value = getattr(options.data if is_job and one in fields(spec.Data) else options, one.name)
    value = value.address if one.name == "cluster" else value
    assert value is True if is_switch else value in (expected, [expected])


def test_functions_and_flows_take_every_option_and_the_form_describes_each():
    for name in ("preprocess", "export", "train", "evaluate", "compare", "annotate", "audit"):
        keywords = set(inspect.signature(getattr(oarlock, name)).parameters)
        assert keywords == {one.name for one in fields(spec.COMMANDS[name])}
    every = {
        name: getattr(stages, name)
        for name in ("preprocess", "train", "evaluate", "annotate", "audit")
    }
    for name, flow in {**every, "run": flows.pipeline, "tune": flows.tune}.items():
        sections = flow.parameters.definitions.values()
        form = [flow.parameters.properties, *(section["properties"] for section in sections)]
        wanted = {one.name for one in fields(spec.COMMANDS[name])} - set(NOT_PARAMETERS)
        assert wanted <= {key for section in form for key in section}
        described = [one for section in form for one in section.values() if "$ref" not in one]
        assert all(one.get("description") for one in [*described, *sections])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "--ranks must be 1 or more, not 0."),
        ({"workers": 0}, "--workers must be 1 or more, not 0."),
        ({"batch_scale": 0}, "--batch-scale must be more than 0, not 0."),
        ({"keep": "many"}, "--keep: Input should be a valid integer"),
        ({"max_time": "soon"}, "max_time: 'soon' is not a time such as"),
        ({"max_tokens": 0}, "--max-tokens must be 1 or more"),
        ({"gate": {"margin": 2}}, "gate.margin must be less than 1, not 2."),
        ({"wrokers": 2}, "wrokers is not a setting. Choose from .*workers"),
        ({"base": "a", "config": "b"}, "ive a config or a base, not both"),
    ],
)
def test_a_bad_option_is_refused_by_name_before_any_work(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        oarlock.run(train="nowhere", output=tmp_path / "out", **options)


def test_an_unknown_keyword_is_a_type_error_as_for_any_function():
    with pytest.raises(TypeError, match="wrokers"):
        oarlock.evaluate("model", "data", wrokers=2)


def test_python_may_give_paths_tuples_generators_and_none():
    given = {"inputs": (Path(n) for n in "ab"), "output": Path("c"), "drop_labels": ("X",)}
    options = spec.checked(spec.Preprocess, {**given, "strict": None})
    assert (options.inputs, options.output, options.drop_labels) == (["a", "b"], "c", ["X"])
    assert options.strict is False


def test_only_an_option_that_is_not_at_its_default_enters_a_trainings_identity():
    assert spec.TrainingOptions(keep=1).changes() == {}
    assert spec.TrainingOptions(no_accel=True).changes() == {"--no-accel": True}


def test_the_reference_page_is_the_specs():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == page, "Run `python docs/reference.py`."
