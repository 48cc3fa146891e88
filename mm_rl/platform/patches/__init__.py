"""Named patches to dependencies; docs/architecture.md lists them. Internal."""
