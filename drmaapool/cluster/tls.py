"""A cluster's own throw-away key and certificate."""

from __future__ import annotations

import datetime
import functools
import os
from typing import Any

from drmaapool.jobs.folder import Folder

_ROLES = ("client", "scheduler", "worker")


def _new_key_and_certificate() -> tuple[bytes, bytes]:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "drmaapool")])
    now = datetime.datetime.now(datetime.timezone.utc)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # Backdated, so that a node whose clock lags accepts it.
        .not_valid_before(now - datetime.timedelta(days=30))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private, certificate.public_bytes(pem)


def security_arguments(security: Any, folder: Folder) -> dict[str, Any]:
    """Turn the ``security`` option into arguments for dask's ``Security`` that name files."""
    write = functools.partial(folder.write, patient=True)
    if security is False:
        return {"require_encryption": False}
    if security is True:
        private, public = _new_key_and_certificate()
        key, certificate = write("key.pem", private), write("cert.pem", public)
        arguments: dict[str, Any] = {"require_encryption": True, "tls_ca_file": certificate}
        for role in _ROLES:
            arguments |= {f"tls_{role}_key": key, f"tls_{role}_cert": certificate}
        return arguments
    arguments = {
        "require_encryption": security.require_encryption or bool(security.tls_ca_file),
        "tls_ciphers": security.tls_ciphers,
        "tls_min_version": int(security.tls_min_version),
        "tls_max_version": security.tls_max_version and int(security.tls_max_version),
    }
    for name in ("tls_ca_file", *(f"tls_{r}_{kind}" for r in _ROLES for kind in ("key", "cert"))):
        if value := getattr(security, name):
            is_text = "\n" in value
            arguments[name] = write(name, value) if is_text else os.path.abspath(value)
    return arguments
