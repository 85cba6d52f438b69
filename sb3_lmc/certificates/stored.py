"""Opening a certificate that this release or an earlier one wrote as JSON."""

import json
import os
from pathlib import Path
from typing import Any

from sb3_lmc.certificates.results import CERTIFICATE_FORMAT
from sb3_lmc.common.checks import InputError
from sb3_lmc.persistence.files import check_format

# What format 2 added to each kind. An older file has no such figures, so they are None.
_ADDED = {
    "GapCertificate": ("estimate", "estimated_gap"),
    "LogCertificate": ("approximate", "logging_value", "censored_rows"),
}


def _upgraded(record: dict[str, Any]) -> dict[str, Any]:
    record = dict.fromkeys(_ADDED.get(record.get("kind", ""), ())) | record | {"format_version": CERTIFICATE_FORMAT}
    return record | {"estimated": _upgraded(record["estimated"])} if record.get("estimated") else record


def read_certificate(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A stored certificate as plain data, with the keys that this release writes.

    :param path: A file from `to_json`, or the `certificate.json` of `sb3-lmc certify`.
    """
    try:
        record = json.loads(Path(path).read_bytes())
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a certificate. Give a file that `to_json` or `certify` wrote.") from error
    check_format(path, version, CERTIFICATE_FORMAT)
    return _upgraded(record)
