"""Saving, loading, inspecting, verifying, converting and comparing checkpoints."""
