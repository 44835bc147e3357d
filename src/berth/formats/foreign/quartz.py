"""Quartz's cron expressions, which begin with seconds and count Sunday as 1, as five cron fields."""

import re

from berth.formats.foreign.cursor import Cursor
from berth.validation.wording import quoted

_DAY_NUMBER = re.compile(r"(?<![/#0-9])[0-9]+")


def five_fields(cursor: Cursor) -> str:
    text = cursor.text()
    fields = text.upper().split()
    if len(fields) == 5 and "?" not in fields:
        return " ".join(fields)
    if len(fields) not in (6, 7):
        cursor.refuse(f'{quoted(text)} does not have six or seven fields. Write one such as "0 30 2 * * ?".')
    second, minute, hour, day, month, weekday, *year = ("*" if each == "?" else each for each in fields)
    if not re.fullmatch(r"[0-5]?[0-9]", second):
        cursor.refuse(f"{quoted(text)} may fire more than once a minute, and Berth cannot. Write 0 for the seconds.")
    if year not in ([], ["*"]):
        cursor.refuse(f"{quoted(text)} names years, and Berth's schedules have none. Remove the last field.")
    if int(second):
        cursor.warn(f"Berth fires at the start of the minute, and not at its second {int(second)}.")
    return " ".join((minute, hour, day, month, ",".join(_weekdays(cursor, each) for each in weekday.split(","))))


def _weekdays(cursor: Cursor, term: str) -> str:
    def from_zero(number: re.Match[str]) -> str:
        if not re.fullmatch("0?[1-7]", number[0]):
            cursor.refuse(f"{quoted(number[0])} is not a day of the week. Write 1 for Sunday, up to 7 for Saturday.")
        return str(int(number[0]) - 1)

    if term == "L":
        return "6"
    # A step with no end would run on to cron's second Sunday, 7.
    return re.sub(r"^(\w+)/", r"\1-6/", _DAY_NUMBER.sub(from_zero, term))
