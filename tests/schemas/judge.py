"""Whether what the application sees after an operation is what it should see."""

from tests.schemas.application import owner
from tests.schemas.observe import Failure, describe


class WrongError(Exception):
    def __init__(self, cause, detail=""):
        super().__init__(cause, detail)
        self.cause, self.detail = cause, " ".join(str(detail).split())


def _contrast(expected, found):
    if isinstance(expected, list) and isinstance(found, list):
        missing, extra = [x for x in expected if x not in found], [x for x in found if x not in expected]
        if missing or extra:
            return f"{len(missing)} missing {missing[:1]!a:.150}, {len(extra)} extra {extra[:1]!a:.150}"
    return f"{expected!a:.150} became {found!a:.150}"


def _require_part(app, part, expected, found):
    if not (found <= expected if part.kind == "complaints" else found == expected):
        raise WrongError(f"changed {describe(app, part)}", f"{part.name}: {_contrast(expected, found)}")


def require_same(app, expected, found):
    for part in expected | found:
        _require_part(app, part, expected.get(part), found.get(part))


def is_same(app, expected, found):
    try:
        require_same(app, expected, found)
    except WrongError:
        return False
    return True


def require_no_worse(app, sound, damaged, found):
    """After a refusal, whatever the damage had spared is still there."""
    for part in sound:
        if part.kind != "complaints" and damaged.get(part) == sound[part]:
            _require_part(app, part, sound[part], found.get(part))


def require_salvaged(app, sound, backup, found, wounds, witnesses):
    """After a repair that admits to a loss: nothing is lost, or older than it was, beyond what the wounds explain."""
    hurt = {owner(wound.name) for wound in wounds if wound.kind == "table"}
    for part in sound | found:
        expected, now = sound.get(part), found.get(part)
        gaps = [wound.rows for wound in wounds if wound.name == part.name]
        is_hurt = owner(part.name) in hurt
        if part.kind in ("rows", "answer", "ranking") and isinstance(now, Failure):
            raise WrongError(f"unreadable {describe(app, part)}", f"{part.name}: {now.message}")
        if part.kind == "rows" and gaps and now is not None:
            has_witness = bool(witnesses.get(part.name, set()) - {wound.name for wound in wounds})
            _require_rows(describe(app, part), expected, backup[part], now, gaps, has_witness)
        elif part.kind == "answer" and is_hurt:
            if invented := set(now) - set(expected) - set(backup[part]):
                raise WrongError(f"invented {describe(app, part)}", f"{part.name}: {sorted(invented)[:3]}")
        elif not (is_hurt and part.kind.startswith(("ranking", "later"))):
            _require_part(app, part, expected, now)


def _require_rows(what, sound, backup, found, gaps, has_witness):
    """A row of the backup may stand where a page is gone, unless an index shows that it had been deleted.

    Without one, nothing in the file tells a row that was deleted from that page from one that was lost with it.
    """
    places = {row: place for place, row in enumerate(sound)}
    kept, keys = set(found), {key for key, _ in sound}
    gone = {place for gap in gaps for place in gap}
    if lost := [row for row, place in places.items() if place not in gone and row not in kept]:
        raise WrongError(f"lost undamaged {what}", f"{len(lost)}, such as {lost[0]!a:.200}")
    edges = {place for gap in gaps for place in range(gap.start - 1, gap.stop)}
    previous = -1
    for row in found:
        if row in places:
            previous = places[row]
        elif row not in backup:
            raise WrongError(f"invented {what}", f"{row!a:.200}")
        elif previous not in edges or (has_witness and row[0] not in keys):
            raise WrongError(f"resurrected {what}", f"{row!a:.200}")
