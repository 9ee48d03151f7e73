"""What is measured on some steps only."""
