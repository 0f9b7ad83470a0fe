"""What custom components and layers keep outside their weights, such as counts or running means.

It belongs to the saved model, so a checkpoint has to bring it to evaluators and resumed ranks.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from spacy.language import Language
from thinc.api import Model, deserialize_attr, serialize_attr

from oarlock.model.config import has_custom_components
from oarlock.patches import internals

_STORED_ELSEWHERE = ["vocab", "model"]
_FOLDER = "component"


class CustomState:
    """The state of one component, as bytes under names that are the same in every process."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._has_files = not type(pipe).__module__.startswith("spacy.") and all(
            hasattr(pipe, method) for method in ("to_disk", "from_disk")
        )
        model = getattr(pipe, "model", None)
        self._layers = list(model.walk()) if isinstance(model, Model) else []

    def read(self) -> dict[str, bytes]:
        """Return the files that it saves, its layers' attributes and its PyTorch buffers."""
        state = self._files()
        for key, layer, name in self._attributes():
            with suppress(TypeError):  # Thinc does not save such an attribute either.
                value = layer.attrs[name]
                state[key] = serialize_attr(value, value, name, layer)
        for key, buffer in self._buffers():
            state[key] = _bytes_of(buffer)
        return state

    def write(self, state: Mapping[str, bytes]) -> None:
        """Take on what `read` has returned. The component may load its weights anew meanwhile."""
        own = self.read()
        changed = {key for key in state if state[key] != own.get(key)}
        if any(key.startswith(_FOLDER) for key in changed):
            self._load_files(state)
        for key, layer, name in self._attributes():
            if key in changed:
                layer.attrs[name] = deserialize_attr(layer.attrs[name], state[key], name, layer)
        for key, buffer in self._buffers():
            if key in changed:
                _fill(buffer, state[key])

    def _files(self) -> dict[str, bytes]:
        if not self._has_files:
            return {}
        with TemporaryDirectory(prefix="oarlock-") as scratch:
            self._pipe.to_disk(Path(scratch, _FOLDER), exclude=_STORED_ELSEWHERE)
            files = filter(Path.is_file, Path(scratch).rglob("*"))
            return {file.relative_to(scratch).as_posix(): file.read_bytes() for file in files}

    def _load_files(self, state: Mapping[str, bytes]) -> None:
        with TemporaryDirectory(prefix="oarlock-") as scratch:
            for key, content in state.items():
                if key.startswith(_FOLDER) and ".." not in Path(key).parts:
                    Path(scratch, key).parent.mkdir(parents=True, exist_ok=True)
                    Path(scratch, key).write_bytes(content)
            self._pipe.from_disk(Path(scratch, _FOLDER), exclude=_STORED_ELSEWHERE)

    def _attributes(self) -> Iterator[tuple[str, Model, str]]:
        for position, layer in enumerate(self._layers):
            for name in list(layer.attrs):
                yield f"attribute/{position}/{name}", layer, name

    def _buffers(self) -> Iterator[tuple[str, Any]]:
        for position, layer in enumerate(self._layers):
            for index, shim in enumerate(layer.shims):
                for name, buffer in internals.torch_module(shim).named_buffers():
                    yield f"buffer/{position}/{index}/{name}", buffer


def _bytes_of(buffer: Any) -> bytes:
    import torch

    return buffer.detach().cpu().flatten().view(torch.uint8).numpy().tobytes()


def _fill(buffer: Any, content: bytes) -> None:
    import torch

    buffer.copy_(torch.frombuffer(bytearray(content), dtype=buffer.dtype).view(buffer.shape))


def custom_states(nlp: Language, frozen: list[str]) -> dict[str, CustomState]:
    """Return the state of each component that training updates, and that has custom code."""
    return {
        name: CustomState(pipe)
        for name, pipe in nlp.pipeline
        if name not in frozen
        and hasattr(pipe, "update")
        and has_custom_components({"components": {name: nlp.config["components"][name]}})
    }
