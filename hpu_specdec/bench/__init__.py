"""`hpu-specdec bench`."""
