"""The feed tells a reader of every change since a revision, or says that it cannot."""

import random

import pytest

from berth.model.errors import Expired
from berth.model.names import Key, Kind
from berth.server.control import feed

ROOM = 4


@pytest.mark.parametrize("seed", range(20))
def test_a_revision_is_kept_until_more_objects_have_changed_than_there_is_room_for(monkeypatch, seed):
    monkeypatch.setattr(feed, "MAX_OBJECTS", ROOM)
    chance, news = random.Random(seed), feed.ChangeFeed()
    keys = [Key.of(Kind.JOB, f"j{number}") for number in range(chance.randint(1, 2 * ROOM))]
    first, history = news.revision, chance.choices(keys, k=40)
    news.publish(history, event_seq=0)

    for seen in range(len(history) + 1):
        latest = {key: revision for revision, key in enumerate(history[seen:], first + seen + 1)}
        if len(latest) > ROOM:
            with pytest.raises(Expired):
                news.since(first + seen)
        else:
            assert list(news.since(first + seen).items()) == sorted(latest.items(), key=lambda change: change[1])


@pytest.mark.parametrize("offset", [-1, 1], ids=["before its start", "yet to come"])
def test_a_revision_of_another_run_is_refused(offset):
    news = feed.ChangeFeed()
    with pytest.raises(Expired):
        news.since(news.revision + offset)
