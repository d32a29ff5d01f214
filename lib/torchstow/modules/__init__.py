"""Working on modules: loading a checkpoint into one or into its optimizer, and changing its dtype."""
