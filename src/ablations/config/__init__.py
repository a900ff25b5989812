"""Settings: their schema, their files, changes to them, and the identity of a run."""
