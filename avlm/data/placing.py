"""Puts each of a row's media in its place among the texts, where markers and parts are counted."""

from itertools import groupby

from avlm.config.presets import Preset
from avlm.data.markers import Marker, split_at_markers, without_unnumbered_markers
from avlm.data.turns import Turn, make_turn, unmarked_turn, without_clip
from avlm.data.written import WrittenTurn
from avlm.errors import RowError, count
from avlm.media.paths import Kind, Media, MediaRef

_TEMPLATE_ORDER: tuple[Kind, ...] = ("image", "video", "sound")
_Piece = str | Marker | MediaRef  # a marker without text is a content part's place


def with_media(turns: list[WrittenTurn], media: Media, preset: Preset) -> tuple[Turn, ...]:
    """The media of a kind go to its markers, else to its parts, else to the start of the first user turn."""
    as_written = preset.keeps_parts_as_written
    questions = [_pieces(turn, "" if as_written else "\n") for turn in turns if turn.role == "user"]
    markers = [piece for pieces in questions for piece in pieces if isinstance(piece, Marker)]
    by_kind = {kind: [medium for medium in media if medium.kind == kind] for kind in _TEMPLATE_ORDER}
    videos = by_kind["video"]
    marked = {kind: [marker for marker in markers if marker.kind == kind] for kind in _TEMPLATE_ORDER}
    if videos and not by_kind["image"] and not any(marker.text for marker in marked["video"]):
        marked["video"] += marked.pop("image")  # as LLaVA-Video marks them
    if videos and not by_kind["sound"]:
        del marked["sound"]  # they mark the videos' own sound

    places: dict[int, MediaRef] = {}  # by the marker's identity, since equal tags stand for different media
    for kind, theirs in marked.items():
        if chosen := _places_of(kind, theirs, len(by_kind[kind])):
            places.update(zip(map(id, chosen), by_kind.pop(kind), strict=True))
    filled = [[places.get(id(piece), piece) for piece in pieces] for pieces in questions]
    for unplaced in by_kind.values():
        _put_first(filled[0], unplaced)

    # A video's sound is heard with it, and some layouts list it again.
    echoes = {MediaRef(video.path, "sound", *times) for video in videos for times in ((video.start, video.end), ())}
    tidied = (_tidy([piece for piece in pieces if piece not in echoes]) for pieces in filled)
    prompt = [next(tidied) if turn.role == "user" else without_clip(unmarked_turn(turn, as_written)) for turn in turns]
    if not preset.keeps_earlier_turns:
        prompt = [make_turn("user", *(medium for turn in prompt[:-1] for medium in _media(turn)), *prompt[-1].parts)]
    if not as_written:
        prompt = [make_turn(turn.role, *_media(turn), turn.content().strip()) for turn in prompt]
    return tuple(prompt)


def _pieces(turn: WrittenTurn, joiner: str) -> list[_Piece]:
    pieces: list[_Piece] = []
    for kind, text in turn.parts:
        if kind:
            pieces.append(Marker("", kind, None))
        elif text:
            pieces += split_at_markers(text + joiner)
    return pieces


def _places_of(kind: Kind, markers: list[Marker], wanted: int) -> list[Marker]:
    """One for each medium of the kind, in the media's order, or none."""
    plain = [marker for marker in markers if marker.text and marker.number is None]
    if plain and len(plain) != wanted:
        found = count(len(plain), f"{plain[0].text} marker")
        raise RowError(f"the row has {found} and {count(wanted, kind)}; give one marker for each, or none")
    parts = [marker for marker in markers if not marker.text]
    if plain or parts:
        return plain or parts
    numbered = sorted(markers, key=lambda marker: marker.number or 0)
    numbers = [marker.number for marker in numbered]
    if any(number > wanted for number in numbers if number):
        raise RowError(f"the row refers to {numbered[-1].text} but has {count(wanted, kind)}")
    return numbered if numbers == list(range(1, wanted + 1)) else []


def _put_first(pieces: list[_Piece], media: list[MediaRef]) -> None:
    """Before the text, where the chat template has them: images, then videos, then sounds."""
    place = 0
    for after, piece in enumerate(pieces if media else (), 1):
        if isinstance(piece, MediaRef) and _TEMPLATE_ORDER.index(piece.kind) < _TEMPLATE_ORDER.index(media[0].kind):
            place = after
        elif isinstance(piece, str) and piece.strip():
            break
    pieces[place:place] = media


def _tidy(pieces: list[_Piece]) -> Turn:
    """Whitespace goes from the turn's ends, and from between the media that open it."""
    parts: list[str | MediaRef] = []
    has_text = False
    for are_media, run in groupby(pieces, lambda piece: isinstance(piece, MediaRef)):
        if are_media:
            parts += [medium for medium in run if isinstance(medium, MediaRef)]
            continue
        text = without_unnumbered_markers("".join(map(_as_text, run)))
        parts.append(text if has_text else text.lstrip())
        has_text = has_text or bool(parts[-1])
    if parts and isinstance(parts[-1], str):
        parts[-1] = parts[-1].rstrip()
    return make_turn("user", *parts)


def _as_text(piece: _Piece) -> str:
    """A numbered marker that is no medium's place refers to one."""
    if isinstance(piece, Marker):
        return "" if piece.number is None else piece.text
    return piece if isinstance(piece, str) else ""


def _media(turn: Turn) -> list[MediaRef]:
    return [part for part in turn.parts if isinstance(part, MediaRef)]
