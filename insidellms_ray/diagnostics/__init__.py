"""Controls what logs and error messages contain: verbosity and the redaction of secrets."""
