"""A key and a certificate for one cluster, in a folder that only this user can read."""

import os
from pathlib import Path

from distributed import Security

_ROLES = ("client", "scheduler", "worker")


def make_keys(folder: Path) -> Security:
    made = Security.temporary()
    for name, text in (("cert.pem", made.tls_ca_file), ("key.pem", made.tls_client_key)):
        handle = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(handle, "w") as file:
            file.write(text)
    return keys_in(folder)


def keys_in(folder: Path) -> Security:
    files = {
        f"tls_{r}_{part}": str(folder / f"{part}.pem") for r in _ROLES for part in ("cert", "key")
    }
    return Security(require_encryption=True, tls_ca_file=str(folder / "cert.pem"), **files)
