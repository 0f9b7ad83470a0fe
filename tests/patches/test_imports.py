"""PyTorch is hidden from spaCy only where it cannot be needed."""

import json
import sys

import catalogue
import pytest
import srsly

from oarlock.patches.imports import may_need_torch, remember_msgpack_hooks
from support import configs
from support.commands import run

SCRIPT = """
import sys
from oarlock.patches.imports import hide_torch
hide_torch()
import spacy, thinc.compat
spacy.blank("en").add_pipe("ner")
print(thinc.compat.has_torch, "torch" in sys.modules, "transformers" in sys.modules)
"""


@pytest.mark.parametrize(
    "overrides",
    [
        {"paths.vectors": "en_core_web_trf"},
        {"components.ner": {"source": "other"}},
        {"components.ner.source": "other"},
        {"initialize.before_init": {"@callbacks": "spacy.copy_from_base_model.v1"}},
        {"system.gpu_allocator": "pytorch"},
    ],
)
def test_whatever_may_bring_in_pytorch_counts_in_a_config_and_as_an_override(overrides):
    plain = configs.tiny(["tagger", "ner"]).to_str()
    assert not may_need_torch(plain, None) and may_need_torch(plain, "import anything")
    assert may_need_torch(configs.tiny(["tagger", "ner"], overrides).to_str(), None)
    assert may_need_torch(plain + json.dumps(overrides), None)


def test_spacy_starts_without_pytorch_and_the_transformer_plug_in(with_torch):
    assert run(sys.executable, "-c", SCRIPT).stdout == "False False False\n"


@pytest.mark.slow
def test_nothing_is_hidden_from_an_unknown_plug_in(with_torch, tmp_path):
    (tmp_path / "plugin.py").write_text("def make(): pass\n")
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[spacy_architectures]\nmine = plugin:make\n")
    assert run(sys.executable, "-c", SCRIPT, cwd=tmp_path).stdout == "True True True\n"


def test_a_msgpack_hook_that_is_registered_late_is_used(monkeypatch):
    remember_msgpack_hooks()
    assert srsly.msgpack_loads(srsly.msgpack_dumps([1])) == [1]
    key = (*srsly.msgpack_encoders.namespace, "late")
    monkeypatch.setitem(
        catalogue.REGISTRY, key, lambda one, chain: "set" if one == {1} else chain(one)
    )
    assert srsly.msgpack_loads(srsly.msgpack_dumps([{1}])) == ["set"]
