"""Information-flow limits: what a mask hides from each read-out, whatever the weights."""

from lemmalens.constructions.limits.architecture import Architecture
from lemmalens.constructions.limits.built_in import problem_from_task
from lemmalens.constructions.limits.least import Least, find_least
from lemmalens.constructions.limits.limit import Limit, find_limit
from lemmalens.constructions.limits.problems import Problem

__all__ = ["Architecture", "Least", "Limit", "Problem", "find_least", "find_limit", "problem_from_task"]
