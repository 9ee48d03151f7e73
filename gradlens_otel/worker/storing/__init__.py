"""What the worker hands to the run store."""
