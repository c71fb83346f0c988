"""`python -m benchmarks [TOPIC...]` prints ratios. With no topic it runs all, and rewrites docs/benchmarks.md."""

import sys

from benchmarks._runner import main
from lemmalens.core.errors import LemmaLensError

try:
    main(sys.argv[1:])
except LemmaLensError as error:
    sys.exit(str(error))
