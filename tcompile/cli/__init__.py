"""Internal. Inspection, the demo and the command line: presentation only."""
