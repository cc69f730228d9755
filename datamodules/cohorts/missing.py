"""What sheets write for "no value"."""

import re

_MARKERS = re.compile(
    r"|#?n[/.]?a\.?|n[/.]?d\.?|k\.? ?a\.?|nan|null|<na>|\?+|\.+|'?[-–—]{2,}|[–—]|tbd|unk|pending|missing|undefined"
    r"|unknown|unspecified|unavailable|undetermined|unbekannt|inconnu|desconocido|no data"
    r"|not[ _]?(available|applicable|reported|evaluated|assessed|performed|done|tested|known|recorded|specified)"
    # TCGA's own markers, such as [Not Available] and [Discrepancy].
    r"|\[[a-z ]+\]"
)


def means_missing(text: str) -> bool:
    return _MARKERS.fullmatch(text.casefold()) is not None
