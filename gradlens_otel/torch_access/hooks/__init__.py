"""How torch is made to call us."""
