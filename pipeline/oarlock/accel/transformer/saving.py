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
    """In this block, these are saved as marks. The function puts them into a saved folder."""
    copies: dict[bytes, Any] = {}

    def marked(shim: Any) -> bytes:
        state = internals.torch_module(shim).state_dict()
        held = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        copies[mark := os.urandom(16)] = twin = copy(shim)
        del twin.to_bytes
        internals.set_torch_module(twin, SimpleNamespace(state_dict=lambda: held))
        return mark

    def put_in(folder: Path) -> None:
        for file in list(folder.glob("*/model")) if copies else ():
            saved = file.read_bytes()
            if marks := [mark for mark in copies if mark in saved]:
                whole = {mark: copies.pop(mark).to_bytes() for mark in marks}
                model: Any = srsly.msgpack_loads(saved)
                model["shims"] = [[whole.get(one, one) for one in own] for own in model["shims"]]
                file.write_bytes(srsly.msgpack_dumps(model))
        assert not copies

    for shim in shims:
        shim.to_bytes = lambda shim=shim: marked(shim)
    try:
        yield put_in
    finally:
        for shim in shims:
            del shim.to_bytes
