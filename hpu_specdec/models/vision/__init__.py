"""Images: their encoder on static shapes, and the pool in which its outputs wait for a prefill."""
