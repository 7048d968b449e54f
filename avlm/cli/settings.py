import typer

from avlm.config.part import choices_of, spell_value
from avlm.config.spec import KEYS, SETTINGS


def settings() -> None:
    """List every setting with its default, as a YAML file to start from."""
    typer.echo("# Set a key in the file given by --config, as --set KEY=VALUE, or as a flag such as --video-fps 4.")
    for key in KEYS:
        field = SETTINGS[key]
        choices = f" ({' | '.join(choices_of(field))})" if choices_of(field) else ""
        default = "" if field.is_required() or field.default is None else f" {spell_value(field.default)}"
        typer.echo(f"\n# {field.description}{choices}\n# {key}:{default}")
