"""A TLS key for one cluster. Only those who have it can connect."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Security


def make_keys(folder: Path | None = None) -> Security:
    """Make a new key, in memory or in files that only this user can read.

    Dask's `Security.temporary` makes an RSA key, which would add up to half a second to each start.
    """
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=oarlock")
    # Other nodes' clocks may be behind.
    valid = now - timedelta(days=1), now + timedelta(days=365)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    if folder is None:
        return _security(certificate.decode(), secret.decode())
    for file, content in (("cert.pem", certificate), ("key.pem", secret)):
        handle = os.open(folder / file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(handle, "wb") as stream:
            stream.write(content)
    return keys_in(folder)


def keys_in(folder: Path) -> Security:
    """Return the key that `make_keys` has written to a folder."""
    return _security(str(folder / "cert.pem"), str(folder / "key.pem"))


def _security(certificate: str, key: str) -> Security:
    given = {"tls_ca_file": certificate}
    for role in ("client", "scheduler", "worker"):
        given.update({f"tls_{role}_cert": certificate, f"tls_{role}_key": key})
    return Security(require_encryption=True, **given)
