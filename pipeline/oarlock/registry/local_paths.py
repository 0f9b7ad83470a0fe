"""Taking the paths of the machine that has trained a model out of the copy that is shipped."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import srsly
from spacy.util import load_config, walk_dict
from thinc.api import Config

from oarlock import log
from oarlock.registry.layout import CONFIG
from oarlock.storage.location import is_url

_LOADED = ("nlp", "components")
"""spaCy reads only these sections of a config when it loads a model."""


def remove_local_paths(model: Path) -> None:
    """Remove the absolute paths and URLs from a model's folder, unless loading it needs them."""
    config = load_config(model / CONFIG)
    whole = config.interpolate()
    for keys, name in _encoder_names(whole):
        _block_of(config, keys)["name"] = os.path.basename(name.rstrip("/\\"))
        _rename_encoders(model / keys[1] / "model")
    needed = _loaded_sections(config)
    for keys, value in list(walk_dict(config)):
        if keys[0] not in _LOADED and _has_path(value):
            block = _block_of(config, keys)
            block[keys[-1]] = None
            if _loaded_sections(config) != needed:
                block[keys[-1]] = value
    for keys, value in walk_dict(needed):
        if _has_path(value) and isinstance(value, str) and os.path.isfile(value):
            log.warning(f"{'.'.join(keys)} is {value}. The wheel names that file, and lacks it.")
    config.to_disk(model / CONFIG)


def _has_path(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_path, value.values()))
    if isinstance(value, list):
        return any(map(_has_path, value))
    return isinstance(value, str) and (os.path.isabs(value) or is_url(value))


def _loaded_sections(config: Config) -> dict[str, Any]:
    whole = config.interpolate()
    return {name: whole[name] for name in _LOADED}


def _block_of(config: Config, keys: list[str]) -> dict[str, Any]:
    """Return the block that holds a setting, also if the config refers to it by a variable."""
    block: Any = config
    for key in keys[:-1]:
        block = block[key]
        if isinstance(block, str):
            block = _block_of(config, [*block.strip("${}").replace(":", ".").split("."), ""])
    return block


def _encoder_names(whole: Config) -> Iterator[tuple[list[str], str]]:
    """Yield each setting that names an encoder's folder. A saved model holds its own copy."""
    for keys, value in walk_dict({"components": whole["components"]}):
        if keys[-1] == "name" and _has_path(value):
            architecture = _block_of(whole, keys).get("@architectures", "")
            if architecture.startswith("spacy-transformers."):
                yield keys, value


def _rename_encoders(file: Path) -> None:
    """Shorten the folders that a component's saved weights name to their last part."""
    saved: Any = srsly.msgpack_loads(file.read_bytes())
    for attributes in saved["attrs"]:
        if "has_transformer" in attributes:
            name = Path(str(srsly.msgpack_loads(attributes["name"]))).name
            attributes["name"] = srsly.msgpack_dumps(name)
    for node, shims in zip(saved["nodes"], saved["shims"], strict=True):
        if node["name"] == "hf-pytorch":
            shim: Any = srsly.msgpack_loads(shims[0])
            shim["config"]["_name_or_path"] = Path(shim["config"].get("_name_or_path", "")).name
            shims[0] = srsly.msgpack_dumps(shim)
    file.write_bytes(srsly.msgpack_dumps(saved))
