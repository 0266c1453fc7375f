"""Models: cheap descriptions that are checked and identified on the driver, and loaded by workers."""
