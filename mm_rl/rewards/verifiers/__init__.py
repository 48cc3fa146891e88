"""The built-in verifiers. `rewards.catalog` gives them their names."""
