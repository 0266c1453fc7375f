"""Workers, and the executors that run them."""
