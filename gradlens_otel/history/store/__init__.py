"""The run store: a SQLite file for each rank. docs/architecture.md gives the format."""
