"""The recipe: schema, loading and checks. Internal."""
