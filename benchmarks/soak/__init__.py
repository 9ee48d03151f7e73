"""A long run in bad surroundings. docs/endurance.md gives the method."""
