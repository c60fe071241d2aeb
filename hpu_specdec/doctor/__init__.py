"""`hpu-specdec doctor`."""
