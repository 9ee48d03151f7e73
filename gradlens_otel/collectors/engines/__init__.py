"""Where each training engine keeps its gradients."""
