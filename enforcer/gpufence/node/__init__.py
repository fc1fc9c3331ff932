"""What the kernel and the driver say about this node."""
