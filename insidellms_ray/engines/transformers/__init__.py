"""The engine that runs transformers models. docs/engine.md explains the design."""
