"""A file for each deployment target."""
