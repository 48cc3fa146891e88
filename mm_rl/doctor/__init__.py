"""`mm-rl doctor`: what is wrong with this installation, and whether its devices compute the right thing. Internal."""
