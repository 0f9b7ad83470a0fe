"""What a search tries: the user's grid, or a short list for the task."""

import json
from collections.abc import Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinc.api import Config

Settings = dict[str, Any]
"""Overrides of the default config and, if their names have no dot, options for generating it."""

_AVERAGED = {"training.optimizer.use_averages": True}
_TOK2VEC = "components.tok2vec.model"
_LARGE_BATCHES = {
    **_AVERAGED,
    "training.dropout": 0.2,
    "training.batcher.size.start": 500,
    "training.batcher.size.stop": 2000,
    "training.batcher.size.compound": 1.003,
    "training.optimizer.learn_rate": 0.002,
    "training.optimizer.beta2": 0.98,
}
_LARGER = {
    **_LARGE_BATCHES,
    f"{_TOK2VEC}.encode.width": 128,
    f"{_TOK2VEC}.encode.depth": 4,
    f"{_TOK2VEC}.embed.rows": [20000, 1000, 5000, 2500],
}
_DECAYED = {**_LARGER, "training.optimizer.learn_rate": 0.004, "training.optimizer.L2": 0.3}
_FOR_NETWORKS: list[Settings] = [
    {**_LARGER, "oarlock.hide_words": 2.0},
    _DECAYED,
    {**_DECAYED, f"{_TOK2VEC}.encode.width": 192, "training.dropout": 0.3},
]
"""Each learns more than the default in the end, and takes a few times as long."""


def grid(tries: Mapping[str, Sequence[Any]]) -> list[Settings]:
    """Return every combination of the values to try, each once."""
    every = (dict(zip(tries, values, strict=True)) for values in product(*tries.values()))
    return list({name_of(settings): settings for settings in every}.values())


def short_list(config: "Config", is_generated: bool) -> list[Settings]:
    """Return a few recipes, the default first. Settings that the config lacks are left out."""
    from oarlock.model.config import leaves

    values, section = dict(leaves(config.interpolate())), config.get("oarlock", {})
    if solver := section.get("solver"):
        found: list[Settings] = [{"oarlock.solver": "svm" if solver == "logistic" else "logistic"}]
        if is_generated and not section.get("encoder"):
            found += [{"network": True}, {"network": True, **_AVERAGED, "training.dropout": 0.25}]
    elif rate := values.get(key := "training.optimizer.learn_rate.initial_rate"):
        found = [{key: rate * factor} for factor in (0.4, 2)]
    else:
        usable = set(values)
        if len(values.get(f"{_TOK2VEC}.embed.rows", ())) != 4:
            usable.discard(f"{_TOK2VEC}.embed.rows")
        found = [{key: one[key] for key in one if key in usable} for one in _FOR_NETWORKS]
    changed = ({k: v for k, v in one.items() if values.get(k) != v} for one in found)
    return list({name_of(settings): settings for settings in [{}, *changed]}.values())


def name_of(settings: Settings) -> str:
    """Return a recipe's name, which lists its settings as briefly as tells them apart."""
    shown = (f"{key.rpartition('.')[2]}={cell_of(value)}" for key, value in settings.items())
    ends = [key.rpartition(".")[2] for key in settings]
    if len(set(ends)) < len(ends):
        shown = (f"{key}={cell_of(value)}" for key, value in settings.items())
    return ", ".join(shown) or "default"


def cell_of(value: Any) -> str:
    """Return a setting's value as `--try` takes it."""
    return value if isinstance(value, str) else json.dumps(value)
