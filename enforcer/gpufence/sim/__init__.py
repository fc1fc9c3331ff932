"""The simulated node, and the demo that runs on it."""
