"""What schedulers execute. It needs only the standard library, and the daemon's socket."""
