"""The pipeline of every command and Python entry point."""
