"""How often an incident is put down to the right cause, batch and operation."""
