"""Our scheduler, and the parts that it calls. Start at `scheduler.py`."""
