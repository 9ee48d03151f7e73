"""One output a file, and what they share."""
