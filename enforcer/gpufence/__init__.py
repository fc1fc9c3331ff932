"""gpufence makes the kernel enforce a batch scheduler's GPU assignments."""
