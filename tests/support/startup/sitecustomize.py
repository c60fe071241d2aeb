"""The tests run this first, and so does every Python that they start."""

import atexit
import gc
import math
import os
import time
from functools import partial

# The collector would take a sixth of the time of importing vLLM, and seconds more at the exit.
gc.set_threshold(100_000, 20, 100)
atexit.register(gc.freeze)
if "PYTEST_CURRENT_TEST" in os.environ:
    # vLLM collects the whole heap as each of a server's processes starts and ends.
    gc.collect = lambda generation=2: 0
# vLLM's processes spin while they wait for each other, which starves the tests beside them.
os.sched_yield = partial(time.sleep, 0.001)
# A test that counts a server's drafts needs them at every step. Its engine's process is forked.
if os.environ.pop("WITHOUT_PLAIN_STEPS", None):
    from hpu_specdec.scheduler import policy

    policy.STEPS_BETWEEN_PLAIN_STEPS = math.inf, math.inf
