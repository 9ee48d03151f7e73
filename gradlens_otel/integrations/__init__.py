"""One line for each training framework. Each module imports its framework, so this one imports none."""
