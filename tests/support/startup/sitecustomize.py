"""The tests run this first, and so does every Python that they start."""

import gc
import os
import time
from functools import partial

# The collector would take a sixth of the time of importing vLLM.
gc.set_threshold(100_000, 20, 100)
# vLLM's processes spin while they wait for each other, which starves the tests beside them.
os.sched_yield = partial(time.sleep, 0.001)
