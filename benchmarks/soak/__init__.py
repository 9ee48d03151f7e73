"""A long run in bad surroundings. benchmarks/README.md gives the method."""
