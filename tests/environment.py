"""What the tests set before vLLM is imported, since it picks its platform once."""

import os
import runpy
from pathlib import Path

os.environ.update(
    VLLM_TARGET_DEVICE="hpu",
    VLLM_PLUGINS="hpu_specdec",
    VLLM_T_COMPILE_FULLGRAPH="true",
    VLLM_DISABLE_COMPILE_CACHE="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOGGING_LEVEL="WARNING",
    # vLLM's CUDA build imports this package, which would start a C++ compiler from every process.
    HUMMING_DISABLE_PARALLEL_BUILD="1",
)
os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
# Tests and the servers that they start share the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
STARTUP = Path(__file__).parent / "support" / "startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)]))
runpy.run_path(STARTUP / "sitecustomize.py")
