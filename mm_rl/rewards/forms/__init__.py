"""The forms in which users write reward functions: mm_rl's, verl's, EasyR1's and TRL's."""
