"""Internal. Dtypes, symbolic sizes, layouts, the primitives, graphs and their rewriting."""
