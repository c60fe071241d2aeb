"""What the runner keeps from step to step. All of it can change a request's text."""
