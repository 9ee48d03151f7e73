"""Where the training loop is: its engine, its events, its steps and its phases."""
