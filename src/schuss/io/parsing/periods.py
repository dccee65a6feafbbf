"""Parse months, quarters and weeks: ``2018-01``, ``Jan 2018``, ``2018-Q1``, ``2018-W05``."""

import re
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.io.arrow import StringArray, match_regex, select_masked
from schuss.io.parsing.dates import EPOCH, SECONDS_PER_DAY, expand_year, parse_month

_YEAR = r"(?:1[6-9]|2[01])\d\d"
_MONTH_NUMBER = r"(?:0?[1-9]|1[0-2])"
_MONTH_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_NAMED_PERIOD = rf"(?:q[1-4]|{_MONTH_NAME})"
_ISO_DATE = rf"{_YEAR}-\d\d-\d\d"
_PERIOD = (
    rf"^(?:{_YEAR}(?:[-/m]{_MONTH_NUMBER}|[-/ ]?{_NAMED_PERIOD}|-?w\d\d)"
    rf"|(?:{_MONTH_NUMBER}[-/]|{_NAMED_PERIOD}[-/., ]*){_YEAR}|{_ISO_DATE}/{_ISO_DATE})$"
)
_SHORT_MONTH = rf"^{_MONTH_NAME}[-/ ']\d\d$"
_SEASON = "^(?:" + "|".join(f"20{year:02}[-/]{year + 1:02}" for year in range(12)) + ")$"


class ShortMonths(NamedTuple):
    """The start of each month in seconds since 1970, and its year as written. Both are NaN for other strings."""

    seconds: Array
    short_year: Array


def parse_periods(texts: StringArray) -> Array:
    """Return the start of each period in seconds since 1970, or NaN. ``texts`` are trimmed and in lower case."""
    seconds = np.full(len(texts), np.nan)
    mask = match_regex(texts, _PERIOD)
    seconds[mask] = [_parse_period(text) for text in select_masked(texts, mask).to_pylist()]
    return seconds


def parse_short_months(texts: StringArray, first_year: int) -> ShortMonths:
    """Parse months such as ``jan-18``, in the century that starts at ``first_year``.

    The number could also be a day of the month, which only the whole column can rule out.
    """
    result = ShortMonths(*np.full((2, len(texts)), np.nan))
    mask = match_regex(texts, _SHORT_MONTH)
    months = select_masked(texts, mask).to_pylist()
    result.short_year[mask] = [int(text[-2:]) for text in months]
    result.seconds[mask] = [_parse_period(f"{text[:3]} {expand_year(int(text[-2:]), first_year)}") for text in months]
    return result


def match_seasons(texts: StringArray) -> Array:
    """Return a mask of the months that could also be two consecutive years, from ``2000-01`` to ``2011-12``."""
    return match_regex(texts, _SEASON)


@lru_cache(2**14)
def _parse_period(text: str) -> float:
    """Return the start of a period that matches `_PERIOD`, or NaN if it does not exist, like week 60."""
    try:
        return (_get_first_day(text) - EPOCH).days * SECONDS_PER_DAY
    except ValueError:
        return np.nan


def _get_first_day(text: str) -> date:
    """Return the first day of a period, or raise `ValueError`."""
    if re.match(_ISO_DATE, text):  # a weekly period of pandas
        return date.fromisoformat(text[:10])
    if text[:4].isdigit():
        year = int(text[:4])
        period = text[4:].lstrip("-/ ")
    else:
        year = int(text[-4:])
        period = text[:-4].rstrip("-/., ")
    if period.startswith("w"):
        return date.fromisocalendar(year, int(period[1:]), 1)
    if period.startswith("q"):
        return date(year, 3 * int(period[1]) - 2, 1)
    month = parse_month(period if period.isalpha() else period.removeprefix("m"))
    return date(year, month, 1)
