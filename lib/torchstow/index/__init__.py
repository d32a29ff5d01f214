"""The description of a checkpoint that all formats share, with no tensor read yet."""
