"""`python -m scripts.random_programs [COUNT] [FIRST_SEED]`: compile random RASP programs and compare them with tracr's
own interpreter, on inputs other than those of the compile-time check. Exit status 1 on a wrong answer or a crash."""

import logging
import operator
import random
import sys
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tracr.rasp import causal_eval, rasp

import lemmalens as ll
from lemmalens.constructions.rasp.compiling import Mismatch

C = rasp.Comparison
VOCABULARIES = (
    [0, 1],
    [1, 2, 3],
    [-2, 0, 3, 7],
    ["a", "b", "c"],
    [0.1, 0.2, 0.7],
    [0.001, 0.002, 0.003],
    [1, 1000, 10**6],
    [True, 2, 2.5],
    [2, 10, "1st", "2nd"],
)
# Functions by the kind of value they take and give.
OF_NUMBER = {
    "number": (
        *(lambda x: x + 1, operator.neg, lambda x: x * x, lambda x: x / 10, lambda x: x * 1000, lambda x: x // 2),
        *(lambda x: x % 3, abs, round, lambda x: x > 0.5, lambda x: x == 1, lambda x: x <= 0, lambda x: 6 / x),
    ),
    "any": (str, lambda x: "high" if x > 1 else x, lambda x: x or None, lambda x: (x > 0, "pair")),
}
OF_ANY = {
    "number": (lambda x: len(str(x)), lambda x: x == "a", lambda x: isinstance(x, str), lambda x: 1.5 if x else -1),
    "any": (lambda x: x, lambda x: str(x)[0], lambda x: True if x == "a" else 1),
}
OF_NUMBERS = (operator.add, operator.sub, operator.mul, max, min, operator.lt, operator.eq, operator.truediv)
OF_PAIRS = (lambda x, y: (x, y), lambda x, y: x if y else "-", lambda x, y: x or y)
ON_NUMBERS = (*C, lambda k, q: k == q - 1, lambda k, q: abs(k - q) <= 1, lambda k, q: k * q, lambda k, q: k % 2)
ON_ANY = (operator.eq, operator.ne, lambda k, q: k is None, lambda k, q: bool(k), lambda k, q: str(k) < str(q))
ONE_INDEX = (C.EQ, lambda k, q: k == q - 1, lambda k, q: k == q + 2, lambda k, q: k == 0, lambda k, q: k == q // 2)


@dataclass(frozen=True)
class Typed:
    sop: rasp.SOp
    kind: str  # "number" or "any"
    may_be_none: bool = False

    @property
    def is_plain_number(self) -> bool:
        return self.kind == "number" and not self.may_be_none


class Grammar:
    """Each rule reads earlier expressions, so programs share subexpressions. Kinds keep most of them defined."""

    def __init__(self, rng: random.Random, vocab: list[Any], causal: bool) -> None:
        self.rng = rng
        numeric = not any(isinstance(token, str) for token in vocab)
        self.pool = [Typed(rasp.indices, "number"), Typed(rasp.tokens, "number" if numeric else "any")]
        extras = [Typed(rasp.Full(rng.choice([0, 2, -0.5])), "number")] + [Typed(rasp.length, "number")] * (not causal)
        self.pool[:0] = [extra for extra in extras if rng.random() < 0.25]

    def program(self, size: int) -> rasp.SOp:
        rules = (self.map, self.sequence_map, self.linear, self.width, self.move, self.mean)
        for _ in range(size):
            new = self.rng.choice(rules)()
            sop = rasp.numerical(new.sop) if new.kind == "number" and self.rng.random() < 0.4 else new.sop
            self.pool.append(Typed(sop.named("x") if self.rng.random() < 0.2 else sop, new.kind, new.may_be_none))
        return self.pool[-1].sop

    def pick(self, fits: Any = lambda typed: True) -> Typed:
        fitting = [typed for typed in self.pool if fits(typed)]
        return fitting[-1] if self.rng.random() < 0.6 else self.rng.choice(fitting)

    def map(self) -> Typed:
        inner, kind = self.pick(), self.rng.choice(["number", "number", "any"])
        function = self.rng.choice((OF_NUMBER if inner.kind == "number" else OF_ANY)[kind])
        # tracr fuses a Map of a Map, and then passes None on to the outer function.
        fuse = inner.kind == "number" and self.rng.random() < 0.5
        return Typed(rasp.Map(function, inner.sop, simplify=fuse), kind, inner.may_be_none or kind == "any")

    def sequence_map(self) -> Typed:
        a, b = self.pick(), self.rng.choice(self.pool)
        numeric = a.kind == b.kind == "number" and self.rng.random() < 0.8
        sop = rasp.SequenceMap(self.rng.choice(OF_NUMBERS if numeric else OF_PAIRS), a.sop, b.sop)
        return Typed(sop, "number" if numeric else "any", a.may_be_none or b.may_be_none)

    def linear(self) -> Typed:
        a, b = (self.pick(lambda typed: typed.kind == "number") for _ in range(2))
        factors = (self.rng.choice([1, -1, 2, 0.5, 0.1, 0]) for _ in range(2))
        return Typed(rasp.LinearSequenceMap(a.sop, b.sop, *factors), "number", a.may_be_none or b.may_be_none)

    def width(self) -> Typed:
        return Typed(rasp.SelectorWidth(self.selector()), "number")

    def move(self) -> Typed:
        values, default = self.pick(), self.rng.choice([None, None, 0, -1.5, "-"])
        if self.rng.random() < 0.6:
            selector = rasp.Select(rasp.indices, rasp.indices, self.rng.choice(ONE_INDEX))
        else:
            selector = rasp.Select(rasp.indices, self.pick().sop, operator.eq)
        selector = selector & self.selector() if self.rng.random() < 0.2 else selector
        kind = "any" if default == "-" else values.kind
        return Typed(rasp.Aggregate(selector, values.sop, default), kind, values.may_be_none or default is None)

    def mean(self) -> Typed:
        values, default = self.pick(lambda typed: typed.is_plain_number), self.rng.choice([0, 0, 1, -0.5, None])
        return Typed(rasp.Aggregate(self.selector(), values.sop, default), "number", default is None)

    def selector(self, depth: int = 2) -> rasp.Selector:
        draw = self.rng.random() if depth else 1
        if draw < 0.25:
            return self.rng.choice([operator.and_, operator.or_])(self.selector(depth - 1), self.selector(depth - 1))
        if draw < 0.35:
            return ~self.selector(depth - 1)
        keys, queries = self.pick(), self.rng.choice(self.pool)
        predicates = ON_NUMBERS if keys.is_plain_number and queries.is_plain_number else ON_ANY
        return rasp.Select(keys.sop, queries.sop, self.rng.choice(predicates))


def same(expected: Any, got: Any) -> bool:
    if isinstance(expected, tuple) and isinstance(got, tuple):
        return len(expected) == len(got) and all(map(same, expected, got))
    numbers = isinstance(expected, int | float) and isinstance(got, int | float)
    return abs(expected - got) <= 1e-4 + 1e-14 * abs(expected) if numbers else expected == got


def trial(seed: int) -> tuple[str, str]:
    """The outcome for one program, and what went wrong. One that has an answer on no input drawn is drawn again."""
    rng = random.Random(seed)
    cases: list[tuple[list[Any], list[Any]]] = []
    while not cases:
        vocab, max_len, causal = rng.choice(VOCABULARIES), rng.choice([3, 4, 5, 6, 8]), rng.random() < 0.35
        program = Grammar(rng, vocab, causal).program(rng.randint(2, 7))
        for length in [max_len] * 6 + [rng.randint(1, max_len) for _ in range(6)]:
            row = rng.choices(vocab, k=length)
            try:
                cases.append((row, (causal_eval.evaluate if causal else rasp.evaluate)(program, row)))
            except (ArithmeticError, TypeError, ValueError):
                continue
    try:
        model = ll.compile(program, vocab, max_len, "decoder" if causal else "encoder", check=16, memory_limit_mb=100)
        answers = model.run_batch([row for row, _ in cases])
    except Mismatch as error:
        return "wrong", str(error)
    except ll.LemmaLensError as error:
        return "refused", str(error)
    except Exception:
        return "crashed", traceback.format_exc()
    for (row, expected), got in zip(cases, answers, strict=True):
        if len(got) != len(expected) or not all(map(same, expected, got)):
            return "wrong", f"On {row} the model gives {got} in place of {expected}."
    return "right", model.cfg.dtype


def main(count: int = 5000, first_seed: int = 0) -> int:
    logging.getLogger("absl").setLevel(logging.ERROR)
    outcomes: Counter[str] = Counter()
    for seed in range(first_seed, first_seed + count):
        outcome, detail = trial(seed)
        outcomes[f"right in {detail}" if outcome == "right" else outcome] += 1
        if outcome != "right":
            print(f"seed {seed} {outcome}: {detail}", flush=True)
    print(f"{count} programs: " + ", ".join(f"{number} {outcome}" for outcome, number in sorted(outcomes.items())))
    return int(bool(outcomes["wrong"] or outcomes["crashed"]))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
