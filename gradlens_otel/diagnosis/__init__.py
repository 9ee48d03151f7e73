"""From an incident's recording to its likely cause, and what to try. Floats only."""
