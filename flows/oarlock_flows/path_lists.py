"""Long lists of input paths, which are kept in files because Prefect caps parameters at 512 KiB."""

import json
from pathlib import Path
from typing import Any

from prefect.settings import get_current_settings

from oarlock.errors import InputError
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

FORMAT_VERSION = 1
MOST_BYTES = 64 << 10
"""Of a list that stays among the parameters. A job has up to three."""
ENDING = ".oarlock-paths.json"


def shortened(value: Any) -> Any:
    """Return parameters in which each long list holds only the name of a file that has it."""
    if isinstance(value, dict):
        return {name: shortened(inner) for name, inner in value.items()}
    if not isinstance(value, list | tuple) or len(json.dumps(value, default=str)) <= MOST_BYTES:
        return value
    file = get_current_settings().home / "oarlock-paths" / f"{fingerprint(value)}{ENDING}"
    Location.of(file).write(json.dumps({"version": FORMAT_VERSION, "paths": value}).encode())
    return [str(file)]


def expanded(value: Any) -> Any:
    """Return parameters as they were before they were shortened."""
    if isinstance(value, dict):
        return {name: expanded(inner) for name, inner in value.items()}
    if not (isinstance(value, list) and len(value) == 1 and str(value[0]).endswith(ENDING)):
        return value
    try:
        stored = json.loads(Path(value[0]).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"The list of input paths cannot be read ({error}). Start `oarlock serve` again."
        ) from None
    if stored["version"] > FORMAT_VERSION:
        raise InputError(f"{value[0]} is from a later version of Oarlock. Upgrade Oarlock.")
    return stored["paths"]
