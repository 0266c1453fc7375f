"""Config files: YAML parsing, schemas and validation."""
