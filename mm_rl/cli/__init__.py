"""The commands: parse, call, print. Internal."""
