"""The built-in verifiers, one file per kind. `rewards.catalog` gives them their names."""
