"""Internal. Rewrites from a graph to a graph. `pipeline.py` lists them in order."""
