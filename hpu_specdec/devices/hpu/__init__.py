"""Intel Gaudi 2 and 3. `environment` and `operators` can be imported without Intel's bridge."""
