"""Translating the recipes of other frameworks."""
