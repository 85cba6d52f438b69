"""Confidence bounds on any policy's expected return and on its gap to the optimum, from an env or from a log."""

from sb3_lmc.certificates.gap import certify_gap
from sb3_lmc.certificates.logged import certify_log
from sb3_lmc.certificates.named_policy import NamedPolicy
from sb3_lmc.certificates.results import (
    Approximation,
    GapCertificate,
    Improvement,
    LogCertificate,
    LoggingValue,
    Shortage,
    ValueCertificate,
)
from sb3_lmc.certificates.stored import read_certificate
from sb3_lmc.certificates.value import certify_better, certify_value

__all__ = [
    "Approximation",
    "GapCertificate",
    "Improvement",
    "LogCertificate",
    "LoggingValue",
    "NamedPolicy",
    "Shortage",
    "ValueCertificate",
    "certify_better",
    "certify_gap",
    "certify_log",
    "certify_value",
    "read_certificate",
]
