"""The import paths of insideLLMs. Re-exports only."""
