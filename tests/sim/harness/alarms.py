"""Carries alarms from the server to the fake routers. A program refuses the path `/broken`."""

from berth.kinds.actor.alarms import AlarmAnswered
from berth.model.link.calls import AlarmFired

POLL_S = 0.05
PATIENCE_S = 20


class Courier:
    def __init__(self, berth):
        self._berth, self._world = berth, berth.world
        self.answered = []
        """Each alarm that a program has answered, with the time."""
        berth.server.on_fire = lambda fire: self._world.soon(0.01, self._deliver, berth.server.engine, fire)

    def _deliver(self, engine, fire):
        node = self._berth.nodes[fire.node]
        if node.router and not node.cut_off and fire.alarm.attempt in node.router.serving():
            self._await(engine, fire, node.router, node.request(fire.alarm.host, patience_s=PATIENCE_S))
        else:
            self._answer(engine, fire, AlarmFired(missed=True))

    def _await(self, engine, fire, router, request):
        node = self._berth.nodes[fire.node]
        if request.status == 200:
            self.answered.append((fire.alarm, self._world.now))
        if node.router is not router or node.cut_off:
            self._answer(engine, fire, AlarmFired(missed=True))
        elif request.status is None:
            self._world.later(POLL_S, self._await, engine, fire, router, request)
        else:
            status = 500 if fire.alarm.path == "/broken" else request.status
            self._answer(engine, fire, AlarmFired(None if status == 200 else f"It got {status}."))

    def _answer(self, engine, fire, result):
        if engine is self._berth.server.engine:
            self._berth.server.step(AlarmAnswered(fire.key, fire.alarm, result))
