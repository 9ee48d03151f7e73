"""Whether unchanged scripts finish unattended when a fault strikes, beside torchrun's own restarts."""
