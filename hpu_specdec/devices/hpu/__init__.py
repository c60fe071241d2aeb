"""Intel Gaudi 2 and 3. `environment` and `operators` need no bridge to be imported."""
