"""avlm settings"""

import typer

from avlm.config.settings import KEYS, Settings, choices_of, spell_value


def settings() -> None:
    """List every setting with its default, as a YAML file to start from."""
    typer.echo("# Set a key in the file given by --config, as --set KEY=VALUE, or as a flag such as --video-fps 4.")
    for key in KEYS:
        field = Settings.model_fields[key]
        choices = f" ({' | '.join(choices_of(key))})" if choices_of(key) else ""
        default = "" if field.is_required() or field.default is None else f" {spell_value(field.default)}"
        typer.echo(f"\n# {field.description}{choices}\n# {key}:{default}")
