"""The Ray executor. Nothing outside this package imports Ray."""
