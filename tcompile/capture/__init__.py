"""Internal. `compile`: the tape, guards, graph breaks, and the soundness of Functions."""
