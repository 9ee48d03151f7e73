"""What is measured on the training thread, one subject a file."""
