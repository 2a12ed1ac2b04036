"""Internal. `explain`: compiles without running, and describes the result."""
