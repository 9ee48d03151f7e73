"""One-off looks into a model, with no monitor."""
