"""Readers that stream items from files, inline lists, the Hugging Face Hub and registered loaders."""
