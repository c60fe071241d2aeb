"""Block heads: DFlash, DSpark and DFlash 2."""
