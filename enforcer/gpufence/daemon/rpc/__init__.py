"""The socket: who is calling, what they may ask, and the answers."""
