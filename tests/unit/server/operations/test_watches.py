"""What a watch with a selector is told."""

import asyncio
from contextlib import closing


def config(name, **labels):
    return {"apiVersion": "berth/v1", "kind": "Config", "metadata": {"name": name, "labels": labels}, "spec": {}}


async def test_an_object_that_stops_matching_is_sent_as_deleted_once_and_may_come_back(rig):
    await rig.admin.apply([config("a", tier="web")])
    revision = rig.context.control.feed.revision

    with closing(rig.user(rig.admin_token).blocking.watch("config", revision, selector="tier=web")) as watch:

        async def news_after(*documents):
            for document in documents:
                await rig.admin.apply([document])
            change = await asyncio.to_thread(next, watch)
            return change["type"], change["object"]["metadata"]["name"]

        assert await news_after(config("a", tier="db")) == ("DELETED", "a")
        assert await news_after(config("a"), config("b", tier="web")) == ("CHANGED", "b")
        assert await news_after(config("a", tier="web")) == ("CHANGED", "a")
        assert await news_after(config("a")) == ("DELETED", "a")


def job(name):
    spec = {"queue": "later", "task": {"command": ["true"]}}
    return {"apiVersion": "berth/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


async def test_a_status_that_changes_with_another_object_is_sent_although_no_commit_names_it(rig):
    for name in ("first", "second"):
        await rig.admin.apply([job(name)])
    revision = rig.context.control.feed.revision
    queue = {"apiVersion": "berth/v1", "kind": "Queue", "metadata": {"name": "later"}, "spec": {"stop": "hold"}}

    with closing(rig.user(rig.admin_token).blocking.watch("job", revision, name="second")) as watch:
        change = asyncio.create_task(asyncio.to_thread(next, watch))
        await rig.admin.apply([queue])

        assert (await change)["object"]["status"]["reason"] == "QueueStopped"
    assert "second" not in {key.name for key in rig.context.control.feed.since(revision)}
