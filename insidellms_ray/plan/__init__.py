"""From a job to its runs, their identities and their items."""
