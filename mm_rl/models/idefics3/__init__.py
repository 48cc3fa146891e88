"""Idefics3 and SmolVLM: a SigLIP tower and a Llama decoder. Internal."""
