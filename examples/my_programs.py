"""RASP programs to try: `lemmalens compile my_programs.py:sort --vocab 1,2,3 --max-len 8`.

A program is an S-Op of `tracr.rasp`, or a function that returns one.
"""

from tracr.rasp import rasp
from tracr.rasp.rasp import Aggregate, Comparison, Select, SelectorWidth, SequenceMap, indices, tokens


def sort():
    """Stock tracr compiles this too, but miscounts the ranks of long inputs."""
    key = SequenceMap(lambda token, index: (token, index), tokens, indices).named("key")
    rank = SelectorWidth(Select(key, key, Comparison.LT)).named("rank")
    return Aggregate(Select(rank, indices, Comparison.EQ), tokens).named("sort")


def look_back(by=1):
    """The token `by` places earlier, or "-"."""
    return Aggregate(Select(indices, indices, lambda key, query: key == query - by), tokens, default="-").named("back")


so_far = Select(indices, indices, Comparison.LEQ)
running_mean = rasp.numerical(Aggregate(so_far, rasp.numerical(tokens), default=0)).named("running_mean")
earlier_copies = SelectorWidth(Select(tokens, tokens, Comparison.EQ) & Select(indices, indices, Comparison.LT))
