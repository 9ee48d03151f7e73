"""The run store: a SQLite file for each rank. docs/store.md gives the format."""
