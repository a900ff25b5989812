"""The commands and their options. Each imports its work only once it is chosen."""
