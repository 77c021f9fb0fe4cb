"""`python -m rlhf`, which is also what `accelerate launch -m rlhf` and `torchrun -m rlhf` run."""

import sys

from rlhf.cli import main

sys.exit(main())
