"""All that relies on private parts of torch, scans the heap or looks at a stack."""
