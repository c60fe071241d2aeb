"""Making sure that no worker outlives its server, and so keeps a card."""

import multiprocessing
import os
import signal
import threading
import time

_GRACE_SECONDS = 10


def end_with_parent() -> None:
    """vLLM's workers look for their parent only between calls, and a warm-up is one long call."""
    parent = multiprocessing.parent_process()
    ours = multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker"))
    if parent is None or not ours:
        return

    def watch() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)  # It is stuck in a compilation, or in a collective whose peer has gone.

    threading.Thread(target=watch, name="end-with-parent", daemon=True).start()
