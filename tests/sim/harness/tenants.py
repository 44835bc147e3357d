"""One namespace's share of the vocabulary in which stories are told."""

import math

from berth.core.status.explain import explain
from berth.core.tenants import usage
from berth.kinds.actor.requests import KeepAwakeAsked
from berth.model.api.status import State
from tests.sim.harness.cluster import AWAKE, document, task


class Tenant:
    def __init__(self, berth, namespace):
        self._berth, self.namespace = berth, namespace

    def document(self, kind, name, **spec):
        return document(kind, name, **spec) | {"metadata": {"name": name, "namespace": self.namespace}}

    def apply(self, kind, name, **spec):
        return self._berth.apply(self.document(kind, name, **spec))

    def quota(self, name="limits", **spec):
        return self.apply("Quota", name, **spec)

    def job(self, name, script="serve", fields=(), **spec):
        return self.apply("Job", name, task=task(script) | dict(fields), **spec)

    def template(self, name="counter", script="serve", fields=(), **spec):
        return self.apply("ActorTemplate", name, **{"task": task(script) | dict(fields), "idle": AWAKE} | spec)

    def actors(self, count, fields=(), template="counter", **spec):
        self.template(template, fields=fields, **spec).becomes(State.READY)
        return [self.apply("Actor", f"{template}{index}", template=template) for index in range(count)]

    def keep_awake(self, *actors):
        for actor in actors:
            self._berth.server.step(KeepAwakeAsked(actor.key, 30 * 86400))

    def connect(self, actor):
        """A request that never ends, as a WebSocket."""
        return next(iter(self._berth.nodes.values())).request(actor.key.host, 10**6, math.inf)

    def why(self, thing, *, as_admin=False):
        server = self._berth.server
        reader = None if as_admin else self.namespace
        return " ".join(explain(server.cluster, server.view(thing.key), server.stored(thing.key), (), reader).lines)

    @property
    def usage(self):
        return usage.of_namespaces(self._berth.server.cluster, {self.namespace: 0})[0]
