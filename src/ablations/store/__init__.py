"""Every stored format, with its version and migrations. All writes are atomic."""
