"""What a column's name suggests about its values. A name is never sufficient evidence on its own."""

import re
from functools import lru_cache

ID_NAME = re.compile(
    r"(?i:^(index|idx|key|serial|obs|record|instan(t|ce)|row(.?(num|number|names?))?|unnamed\W*\d*)$"
    r"|^(row|user|cust|customer|order|item|record|[ug]u)id$|(^|[\W_])id([\W_\d]|$)|[\W_](no\.?|nr|key)$)"
    r"|[a-z\d]I[dD]$|^ID[a-z]|^id[A-Z]"
)
STORED_INDEX = re.compile(r"__index_level_\d+__")  # what pandas calls an unnamed index in a Parquet file
DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datetime|timestamp)$|^date[\W_]|ed_(at|on)$)|[a-z]Date$")
UNNAMED = re.compile(r"(?i)[01]|unnamed\W*[01]?")  # what readers and pandas call a first column without a name

# The remaining patterns apply to the output of `_split_words`.
_CODE = re.compile(
    r"(^| )(zip|zip ?code|post(al)? ?code|plz|fips|sku|ean|upc|isbn|code)$"
    r"|^(store|shop|product|movie|zone|location|patient|session|account|client|member|employee|device)id$"
)
_AGGREGATE = re.compile(r"^(n|num|number of|lines of) |(^| )(count|length|len|total)( |$)")
_QUANTITY = re.compile(
    r"(^| )(age|amount|amt|price|cost|salary|income|revenue|sales|balance|total|market cap|count|qty|quantity"
    r"|weight|height|distance|days|hours|minutes|seconds|bytes)$"
)
_CALENDAR_COUNTER = re.compile(r"(^| )(hour|day|week|month|quarter|year|period) (no|nr)$")
_ROW_INDEX = re.compile(r"index|idx|obs|record|instan(t|ce)|row ?(num|number|names?)?|unnamed ?\d*")
_AMOUNT_AS_OF = re.compile(r"\w (to|at|on|by|per|since|as of) date$|^date (count|diff)|(valued|priced) at$")
_INTERVAL_END = re.compile(r"(valid|effective|active|from|period|booked|leave) to date$")
_DURATION = re.compile(r"duration|elapsed|(run|lap|wait|talk|hold|travel|cycle) ?time|(^| )(length|pace|lap|wait)$")


def _split_words(name: str) -> str:
    """Return the words of a snake_case or camelCase name in lower case, separated by single spaces."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()


@lru_cache(2**16)
def is_id_name(name: str) -> bool:
    """Return whether the name is that of an identifier, a code or a row number."""
    return bool(ID_NAME.search(name)) or is_code_name(name)


@lru_cache(2**16)
def is_code_name(name: str) -> bool:
    """Return whether repeated integers under this name label entities, as in ``store_id`` and unlike ``id_count``."""
    words = _split_words(name)
    if _AGGREGATE.search(words) or _ROW_INDEX.fullmatch(words) or _CALENDAR_COUNTER.search(words):
        return False
    return bool(ID_NAME.search(name) or _CODE.search(words))


def is_quantity_name(name: str) -> bool:
    """Return whether the name is that of a quantity, as ``unit_price`` is and ``price_code`` is not."""
    return bool(_QUANTITY.search(_split_words(name)))


def is_calendar_counter_name(name: str) -> bool:
    """Return whether the name is that of a count of time, as ``week_no`` is and ``store_no`` is not."""
    return bool(_CALENDAR_COUNTER.search(_split_words(name)))


def is_date_name(name: str) -> bool:
    """Return whether the name is that of a date, as ``sale_date`` is and ``sales_to_date`` is not."""
    words = _split_words(name)
    is_amount = _AMOUNT_AS_OF.search(words) and not _INTERVAL_END.search(words)
    return bool(DATE_NAME.search(name)) and not is_amount


def is_duration_name(name: str) -> bool:
    """Return whether the name is that of a duration, as ``lap_time`` is and ``start_time`` is not."""
    return bool(_DURATION.search(_split_words(name)))


@lru_cache(2**16)
def is_suggestive(name: str, defaults_version: int = 2) -> bool:
    """Return whether a column of numbers with this name might be ids, codes, row numbers or dates."""
    if ID_NAME.search(name) or DATE_NAME.search(name) or STORED_INDEX.fullmatch(name):
        return True
    return defaults_version >= 2 and (is_code_name(name) or bool(UNNAMED.fullmatch(name)))
