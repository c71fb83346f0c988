"""No counting without positions: with no mask, positional code or BOS, x and x twice give the same states."""

import itertools

import numpy as np

from lemmalens.core.claims import Claim
from lemmalens.reports.report import Section
from lemmalens.studies.expressivity.specimens import BARBERO, Specimen, random_specimen

_LONGEST = 4


def counting_claim(specimen: Specimen, bos: bool = False) -> Claim:
    """Checked on every short prompt over three tokens; with `bos`, a fourth token stands in front."""
    symbols, start = specimen.tokens[:3], specimen.tokens[3:4] if bos else ()
    largest, worst, count, tolerance = 0.0, None, 0, 0.0
    for length in range(1, _LONGEST + 1):
        words = list(itertools.product(symbols, repeat=length))
        once, twice = (specimen.states(np.array([start + word * times for word in words])) for times in (1, 2))
        once, twice = once[:, -length:], twice[:, -length:]
        gaps = ((once - twice).norm(dim=-1) / once.norm(dim=-1)).nan_to_num(nan=np.inf).amax(1)
        count, tolerance = count + len(words), 1e-10 if once.element_size() == 8 else 1e-4
        if gaps.max() >= largest:
            largest, worst = float(gaps.max()), words[int(gaps.argmax())]
    return Claim.from_check(
        f"no-counting-{specimen.key}",
        f"In {specimen.name}, each token of a prompt x has the same final state in x and in x repeated twice, "
        f"to a relative {tolerance:g}.",
        counterexample=None if largest <= tolerance else {"x": worst, "relative_difference": largest},
        domain=f"every prompt of up to {_LONGEST} tokens from the ids {', '.join(map(str, symbols))}",
        size=count,
        finding=f"Over all {count} prompts of up to {_LONGEST} tokens, the largest difference is {largest:.2g}.",
        source=None if bos or getattr(specimen.model.cfg, "mask", None) != "full" else specimen.source(BARBERO),
    )


def counting_section(specimen: Specimen, seed: int, with_random: bool) -> Section:
    claims = [counting_claim(specimen)]
    if with_random:
        name = "a random transformer with no mask and no positional code"
        shape = {"mask": "full", "positional": None, "dtype": "float64"}
        bare = counting_claim(random_specimen(seed, "random", name, **shape))
        with_bos = counting_claim(random_specimen(seed, "with-bos", f"{name}, given a BOS token", **shape), bos=True)
        claims = [bare, with_bos, *claims]
    return Section(
        "No counting without positions",
        "Softmax attention sees shares, not counts. With nothing to mark a position, doubling a prompt changes no "
        "share, so no weights can count. A BOS token, a causal mask or a positional code breaks the identity: for a "
        "model that has one, 'refuted' is the expected verdict and means that this limit does not bind it.",
        claims,
    )
