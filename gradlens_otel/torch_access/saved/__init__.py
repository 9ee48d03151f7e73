"""What a forward pass has saved for backward, read before backward begins."""
