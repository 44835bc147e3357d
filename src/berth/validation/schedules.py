"""What a cron schedule and its time zone must obey."""

from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any

from berth.model.errors import Invalid
from berth.model.names import suggestion
from berth.validation.wording import quoted

_MAX_SCHEDULE_CHARS = 500
_SCHEDULE_FORM = 'Write minute, hour, day of month, month and day of week, such as "30 2 * * mon-fri".'


def checked_schedule(schedule: str | None, time_zone: str) -> dict[str, Any]:
    """The two fields, each in its normal form."""
    if schedule is not None and (problem := _schedule_problem(schedule)):
        raise Invalid(f"{quoted(schedule)} {problem}. {_SCHEDULE_FORM}", path=("schedule",))
    if (zone := _zones().get(time_zone.lower())) is None:
        raise Invalid(f"{quoted(time_zone)} is not a time zone. {_zone_hint(time_zone)}", path=("timeZone",))
    return {"schedule": schedule and " ".join(schedule.split()), "time_zone": zone}


@lru_cache(maxsize=256)
def _schedule_problem(schedule: str) -> str | None:
    from cronsim import CronSim, CronSimError  # Only a schedule pays for this import.

    if len(schedule) > _MAX_SCHEDULE_CHARS:
        return f"is over {_MAX_SCHEDULE_CHARS} characters long"
    if len(schedule.split()) != 5:
        return "does not have five fields"
    try:
        # The calendar repeats within the years that are searched, so any start gives the same answer.
        first = next(CronSim(schedule, datetime(2001, 1, 1, tzinfo=UTC)), None)
    except CronSimError as error:
        return f"has a {str(error).lower().replace('-', ' ')}"
    except (AssertionError, TypeError, ValueError):  # The parser trips over some mixtures of "L", "#" and "/".
        return "is not a schedule"
    return None if first else "never comes round"


@cache
def _zones() -> dict[str, str]:
    from zoneinfo import available_timezones

    # "localtime" would mean one zone to the command and another to the server.
    return {zone.lower(): zone for zone in sorted(available_timezones() - {"localtime"})}


def _zone_hint(word: str) -> str:
    city = word.lower().replace(" ", "_")
    namesakes = [zone for folded, zone in _zones().items() if folded.endswith(f"/{city}")]
    hint = f'Did you mean "{namesakes[0]}"?' if namesakes else suggestion(word, list(_zones().values()))
    return hint if hint.endswith("?") else "Write one such as UTC or Europe/Paris."
