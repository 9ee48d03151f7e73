"""Small real models that learn real text, and real faults to plant in them. None of it is public API."""
