"""Records what a release makes and offers. Run it with that release's source on PYTHONPATH:

python record.py FOLDER    # fills a new FOLDER, which is then packed as made-COMMIT.tar.xz
"""

import dataclasses
import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
RELEASE = HERE / "0.1.0"


def interface():
    """Each public name's parameters or fields, each command's flags, and each flow's parameters."""
    import oarlock
    from oarlock_flows import arguments, flows, stages

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [f"{one.kind.name} {one.name}={one.default!r}" for one in found]

    found = {}
    for name in oarlock.__all__:
        public = getattr(oarlock, name)
        if dataclasses.is_dataclass(public):
            found[name] = [field.name for field in dataclasses.fields(public)]
        elif inspect.isclass(public):
            found[name] = [f"{base.__name__}" for base in public.__mro__]
        else:
            found[name] = parameters(public)
    for name, command in arguments._parser()._subparsers._group_actions[0].choices.items():
        found[f"oarlock {name}"] = [
            f"{flag} takes {action.nargs}"
            for action in command._actions
            for flag in action.option_strings or [action.dest]
        ]
    for flow in (flows.pipeline, stages.preprocess, stages.train, stages.evaluate, stages.annotate):
        found[f"flow {flow.name}"] = parameters(flow.fn)
    return found


def call_installed(folder, version):
    """Have a Python with this folder on its path take Oarlock's version for this one."""
    (about := folder / f"oarlock-{version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Name: oarlock\nVersion: {version}\n")


def make(folder):
    sys.path.insert(0, str(HERE.parent))
    from support import configs, documents

    shutil.copytree(RELEASE, folder, ignore=shutil.ignore_patterns("*.xz", "__pycache__"))
    documents.save(documents.make(120, seed=1), folder / "train.spacy")
    documents.save(documents.make(60, seed=2), folder / "dev.spacy")
    configs.tiny(["ner", "textcat"], {"nlp.lang": "en"}).to_disk(folder / "config.cfg")
    (folder / "functions.py").write_text("import spacy\n")
    for name, command in (
        ("script", ["script.py", "15"]),
        ("run", ["-P", "-m", "oarlock_flows", "run", "job.toml", "--json"]),
    ):
        with open(folder / f"{name}.json", "w") as summary:
            subprocess.run([sys.executable, *command], cwd=folder, stdout=summary, check=True)
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1))


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
