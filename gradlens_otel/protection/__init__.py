"""Skips bad updates and rolls a run back, with the setting `protect`. It may wait for a device and for other ranks."""
