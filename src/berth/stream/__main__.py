"""`python -m berth.stream FILE`: what each worker of a pipeline runs."""

import sys

from berth.stream.worker.process import main

sys.exit(main(sys.argv[1:]))
