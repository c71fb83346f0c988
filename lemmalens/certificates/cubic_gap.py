"""One layer of linear self-attention has a positive gap on a Gaussian AR process, at every prompt length.

Whiten the prompt and split it into a direction and a radius R, which are independent, with R^2 chi-square on n
degrees of freedom. The layer's forecast is R^3 f(direction) and the Bayes forecast is R g(direction). Whatever f
is, Cauchy-Schwarz leaves a gap of at least v (1 - E[R^4]^2 / (E[R^2] E[R^6])), which is 2v / (n + 4).
The forecast is cubic because the layer has no bias or embedding, and the query's label is 0.

The certificate lists processes with their v. The checker works in rational arithmetic: it confirms that each is
stationary, works v out again, and confirms that it is positive.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from lemmalens.certificates.checking import require

_MAX_ORDER = 64


def explained_variance(phi: Sequence[Fraction], sigma: Fraction) -> Fraction:
    """The variance of the series less that of its noise, from the partial autocorrelations."""
    rule, variance = list(phi), sigma**2
    while rule:
        partial = rule.pop()
        require(abs(partial) < 1, "A process in the certificate is not stationary.")
        rule = [(own + partial * mirror) / (1 - partial**2) for own, mirror in zip(rule, rule[::-1], strict=True)]
        variance /= 1 - partial**2
    return variance - sigma**2


def check(certificate: Mapping[str, Any]) -> str:
    require(certificate["processes"], "The certificate lists no process.")
    parts = []
    for process in certificate["processes"]:
        require(isinstance(process["phi"], list) and len(process["phi"]) <= _MAX_ORDER, "phi must be a short list.")
        phi, sigma = [Fraction(str(float(value))) for value in process["phi"]], Fraction(str(float(process["sigma"])))
        v = explained_variance(phi, sigma)
        require(str(v) == process["v"], f"The Bayes forecast has variance {float(v):.6g}, not the one stated.")
        require(v > 0, "The Bayes forecast is zero, and a layer of zero weights gives it.")
        spelled = ",".join(f"{float(value):.15g}" for value in phi)
        parts.append(f"phi={spelled}, sigma={float(sigma):.15g} (v is about {float(v):.4g})")
    return (
        "At every prompt length n from the order up, every one-layer LSA has a mean squared error that exceeds that of "
        "the true linear rule by at least 2v/(n + 4), where v > 0 is the variance of that rule's forecast, on the "
        f"stationary Gaussian AR process with {'; and with '.join(parts)}."
    )
