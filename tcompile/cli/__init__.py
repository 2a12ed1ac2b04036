"""Internal. The `tcompile` command."""
