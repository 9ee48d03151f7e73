"""The worker's side of the monitor: from the training thread's steps to samples, incidents and snapshots."""
