"""The worker and its model runners."""
