"""Internal. What is compiled for: the chip, what work costs on it, and the user's options."""
