"""Whether the parts of a step, the causes of slowdowns and the check for regressions are right."""
