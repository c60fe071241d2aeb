"""Intel Gaudi 2 and 3. `environment`, `limits` and `operators` need no bridge to be imported."""
