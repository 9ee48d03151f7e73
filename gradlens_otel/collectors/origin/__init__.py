"""The batch and the operation behind a bad step."""
