"""Dispatch to a checker. The checker for a certificate of kind K is `check` in this package's module K."""

import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lemmalens.core.claims import Claim
from lemmalens.core.documents import plain
from lemmalens.core.errors import LemmaLensError


class InvalidCertificate(LemmaLensError):
    """The certificate does not prove what it says."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidCertificate(fault)


def check_certificate(certificate: Any) -> str:
    """The sentence that the certificate proves. It is checked as JSON, the form in which it is stored."""
    require(isinstance(certificate, Mapping), "A certificate must be a JSON object.")
    kind = certificate.get("kind")
    name = str(kind).replace("-", "_")
    known = name in [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    check: Any = getattr(importlib.import_module(f"{__package__}.{name}"), "check", None) if known else None
    require(check, f"There is no checker for certificates of kind {kind!r}; a newer lemmalens may have one.")
    try:
        return check(plain(certificate))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InvalidCertificate(f"The certificate is malformed ({type(error).__name__}: {error}).") from error


def proved_claim(id: str, certificate: Mapping[str, Any], *, finding: str, **evidence: Any) -> Claim:
    """A claim whose statement is the checker's own sentence, so that it cannot say more than was proved."""
    return Claim.from_certificate(id, check_certificate(certificate), certificate, finding=finding, **evidence)


def check_claim(verdict: str, statement: str, finding: str, certificate: Any) -> str:
    """Check a certificate, and that it is about this claim: a proved claim states exactly the checker's
    sentence, and any other claim quotes that sentence in its finding."""
    sentence = check_certificate(certificate)
    matches = sentence == statement if verdict == "proved" else sentence in finding
    require(matches, f"The certificate does not match its claim. What it proves is: {sentence}")
    return sentence
