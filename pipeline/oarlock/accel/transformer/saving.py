"""Saving a transformer from a copy of its weights, while training goes on to change them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import srsly

from oarlock.patches import internals


@contextmanager
def left_out(shims: list[Any]) -> Iterator[Callable[[Path], None]]:
    """Within this block, save each shim as a short mark, and keep a copy of its weights.

    The function that is yielded replaces the marks in a saved folder with those copies.
    """
    copies: dict[bytes, Any] = {}

    def marked(shim: Any) -> bytes:
        state = internals.torch_module(shim).state_dict()
        held = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        snapshot = copy(shim)
        del snapshot.to_bytes
        internals.set_torch_module(snapshot, SimpleNamespace(state_dict=lambda: held))
        mark = os.urandom(16)
        copies[mark] = snapshot
        return mark

    def put_in(folder: Path) -> None:
        if not copies:
            return
        for file in list(folder.glob("*/model")):
            saved = file.read_bytes()
            if marks := [mark for mark in copies if mark in saved]:
                whole = {mark: copies.pop(mark).to_bytes() for mark in marks}
                model: Any = srsly.msgpack_loads(saved)
                model["shims"] = [
                    [whole.get(shim, shim) for shim in layer_shims]
                    for layer_shims in model["shims"]
                ]
                file.write_bytes(srsly.msgpack_dumps(model))
        assert not copies

    for shim in shims:
        shim.to_bytes = lambda shim=shim: marked(shim)
    try:
        yield put_in
    finally:
        for shim in shims:
            del shim.to_bytes
