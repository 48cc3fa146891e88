"""Importing a foreign recipe, and loading what comes of it."""

from mm_rl import load_config
from mm_rl.importers.formats import import_recipe


def imported(source, folder, *arguments, overrides=(), ignored=(), **environment):
    """The report and the config, of a file or of a file's text."""
    if isinstance(source, str):
        (folder / "foreign").write_text(source)
        source = folder / "foreign"
    result = import_recipe(source, arguments, ignored, environment)
    (folder / "recipe.yaml").write_text(result.recipe)
    return result, load_config(folder / "recipe.yaml", overrides)


def values_of(config, names):
    """By the last part of their keys."""
    short = {key.rpartition(".")[2]: value for key, value in reversed(list(config.by_key().items()))}
    return {name: (config.by_key() | short)[name] for name in names}
