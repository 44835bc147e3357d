"""The real agent machine in a fake shell. It may crash between any two effects."""

import math
from collections import deque
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.machine import effects, events
from berth.agent.machine.effects import Checkpoint, Destroy, Start, TakeSave
from berth.agent.machine.entries import Entry, Membership
from berth.agent.machine.machine import Machine
from berth.agent.machine.save_slots import MAX_AT_ONCE
from berth.model.api.status import Reason
from berth.model.api.streams import Figures, Sample
from berth.model.attempts import Ending, OutboundReport, Phase, Progress, save_number
from berth.model.disks import Disk
from berth.model.link.messages import Heartbeat, WakeRefused
from berth.model.link.metrics import Histogram, NodeMetrics, Traffic
from tests.sim.harness.host import ADDRESS, Host
from tests.sim.harness.router import Request, Router
from tests.sim.harness.server import STORE_ID
from tests.sim.harness.world import Alarm, Wire


class Node:
    def __init__(self, world, server, info, peers, auditor):
        self.world, self.server, self.info, self.peers = world, server, info, peers
        self.name = info.name
        self.host = Host(world, auditor)
        if info.snapshot_folder == STORE_ID:
            self.host.snapshots = server.snapshots
        self.host.on_exit = self._exited
        self.on_served = lambda process: None
        self.journal, self.sites = {}, {}
        self.membership = Membership()
        self.cut_off = False
        self.figures, self.cpu_millis = Figures(), 0.0
        """What each of its workers is found to have."""
        self.refusal = self.outbound_problem = None
        self.disks, self.listings = [], {}
        self.machine = self.router = self._wire = None
        self._alarm = Alarm(world, lambda: self.tell(events.TimePassed()))
        self.start()

    def start(self):
        if self.machine:
            return
        self.machine, self.router = Machine(self.info, self.membership), Router(self)
        self._effects, self._actions, self._watched, self._monitored = deque(), {}, set(), set()
        self._unsynced, self._copying, self._changing = {}, set(), {}
        entries = {attempt: Entry(attempt=attempt) for attempt in self.host.processes}
        entries |= {attempt: msgspec.json.decode(data, type=Entry) for attempt, data in self.journal.items()}
        machine = self.machine
        self.tell(events.Booted([self._find(entry) for entry in entries.values()]))
        self._dial(machine)

    def _find(self, entry):
        if entry.launch is None or entry.phase is Phase.ENDED:
            return events.Recovered(entry)
        if entry.snapshot and save_number(entry.snapshot.id):
            return events.Recovered(entry)
        if process := self.host.processes.get(entry.attempt):
            self.host.set_frozen(entry.attempt, False)
        return events.Recovered(
            entry, ADDRESS if process and process.launched else None, self.host.snapshot(entry.attempt)
        )

    def crash(self, restart_after_s=None):
        """The agent dies and its tasks run on. An action that it began may still take effect."""
        if self.machine is None:
            return
        self.world.note(self.name, "crashes")
        self.machine = self.router = None
        self._alarm.set(None)
        for attempt, action in self._actions.items():
            if isinstance(action, TakeSave):
                self._end_pause(attempt)
            if self.world.chance(0.5):
                with suppress(HostError):
                    if image := self._unsynced.get(attempt):
                        self.host.sync_save(image)
                    self.host.finish(attempt, action)
        if self._wire:
            self._wire.close()
            self._wire = None
        if restart_after_s is not None:
            self.world.later(restart_after_s, self.start)

    def request(self, host, takes_s=0.002, patience_s=math.inf):
        request = Request(host, takes_s, patience_s)
        if self.router:
            self.router.request(request)
        return request

    def set_ready(self, attempt, ready):
        """What a replica's readiness probe finds from now on."""
        if process := self.host.processes.get(attempt):
            process.ready = ready
            if self.machine and attempt in self._monitored:
                self.tell(events.ReadinessChanged(attempt, ready))

    # The link.

    def _dial(self, machine):
        if machine is not self.machine or self._wire:
            return
        if self.cut_off or self.server.engine is None:
            self.world.soon(1, self._dial, machine)
            return
        self._wire = Wire(self.world, self, self.server)
        self.server.accept(self._wire)
        self.tell(events.LinkOpened())

    def receive(self, wire, frame):
        if wire is self._wire:
            self.tell(events.FrameArrived(frame))

    def wire_closed(self, wire):
        if wire is self._wire:
            self._wire = None
            self.world.soon(0.5, self._dial, self.machine)
            self.tell(events.LinkClosed())

    # The machine.

    def tell(self, event):
        if (machine := self.machine) is None:
            return
        self.world.note(self.name, event)
        queue, draining = self._effects, bool(self._effects)
        queue.extend(machine.step(event, self.world.now))
        while queue and not draining and machine is self.machine:
            if self.world.chance(self.world.odds.crash / 4):
                self.crash(self.world.random.choice([0.1, 1, 8]))
            else:
                self._carry_out(queue[0])
                queue.popleft()
        if machine is self.machine:
            self._alarm.set(machine.next_alarm())
            if machine.has_left and not draining:
                self.crash()

    def _carry_out(self, effect):
        match effect:
            case effects.Send():
                self._wire.to_server(self._with_vitals(effect.frame))
            case effects.HangUp():
                self._wire.close()
                self.wire_closed(self._wire)
            case effects.GiveUp():
                self.refusal = effect.message
                self.crash()
            case effects.WriteEntry():
                self._check_suspend(effect.entry)
                self.journal[effect.entry.attempt] = msgspec.json.encode(effect.entry)
            case effects.DeleteEntry():
                self.journal.pop(effect.attempt, None)
            case effects.WriteMembership():
                self.membership = effect.membership
            case effects.OpenRoute():
                self.router.open(effect.host, effect.attempt, effect.exclusive)
            case effects.SetRemoteRoutes():
                self.router.set_remote(effect.host, effect.endpoints)
            case effects.HoldRoute():
                self.router.hold(effect.attempt)
            case effects.CloseRoute():
                self.router.close(effect.attempt)
            case effects.RenewRoutes():
                self.router.renew(effect.until)
            case effects.NotifyWaiters(WakeRefused() as news):
                self.router.refuse(news.host, news.status, news.reason)
            case effects.NotifyWaiters(news):
                self.router.explain(news.host, news.reason)
            case _:
                self._act_on_host(effect)

    def set_disk(self, *, pressure):
        self.disks = [Disk(path="/data", device=1, size_bytes=2**30, free_bytes=0, needed_bytes=1, pressure=pressure)]
        self.tell(events.VitalsChanged())

    def _with_vitals(self, frame):
        if not (self.disks and isinstance(frame.message, Heartbeat)):
            return frame
        vitals = NodeMetrics(
            traffic=Traffic(), loop_lag=Histogram(), memory_bytes=0, disk_free_bytes=0, disks=self.disks
        )
        return replace(frame, message=replace(frame.message, vitals=vitals))

    def _check_suspend(self, entry):
        process = self.host.processes.get(entry.attempt)
        if entry.snapshot and save_number(entry.snapshot.id) and process and process.alive:
            assert process.still_since == entry.snapshot.id, "a save stands as the suspend of an actor that ran on"

    def _act_on_host(self, effect):
        match effect:
            case effects.Begin(attempt, action):
                assert attempt not in self._actions, "host actions on one attempt run one at a time"
                assert attempt in self.journal, "the agent journals before it touches the host"
                self._actions[attempt] = action
                self._monitored.discard(attempt)
                if isinstance(action, Destroy):
                    self._watched.discard(attempt)
                if isinstance(action, Checkpoint | TakeSave):
                    self.router.tell_traffic(attempt)
                if not self.host.begin(attempt, action):
                    pass
                elif isinstance(action, TakeSave):
                    assert len(self.saving) <= MAX_AT_ONCE, "too many saves run at once"
                    assert attempt not in self.router.serving(), "requests are let in while a save is written"
                    self.host.processes[attempt].paused = True
                    self.world.soon(self.host.save_takes_s, self._write_save, self._actions, attempt, action)
                elif isinstance(action, Start) and self.host.pull:
                    self.world.later(1, self._pull, self._actions, attempt, action, self.host.pull, 1)
                else:
                    self.world.soon(0.2, self._finish, self._actions, attempt, action)
            case effects.Cancel(attempt):
                self.world.soon(0.05, self._cancel, self._actions, attempt, self._actions.get(attempt))
            case effects.Watch(launch):
                self._watched.add(launch.attempt)
                if not self.host.processes[launch.attempt].alive:
                    self._exited(launch.attempt)
            case effects.SetFrozen(launch, frozen):
                self.host.set_frozen(launch.attempt, frozen)
            case effects.SetOutbound(launch, change):
                self._changing[launch.attempt] = change
                self.world.soon(0.02, self._set_outbound, self._changing, launch.attempt, change)
            case effects.CopyVolume(order) if order.snapshot not in self._copying:
                self._copying.add(order.snapshot)
                self.world.soon(1, self._copy, self.machine, order)
            case effects.RetainCopies(snapshots):
                self._copying &= snapshots
            case effects.Discard(artifacts):
                self._copying -= {each.id for each in artifacts}
                self.world.soon(0.3, self._discard, self.machine, artifacts)
            case effects.Monitor(launch, _, ready):
                self._monitored.add(launch.attempt)
                if launch.worker:
                    self.world.soon(0.01, self._sample, self.machine, launch.attempt, None)
                if ready != self.host.processes[launch.attempt].ready:
                    self.world.soon(1, self.set_ready, launch.attempt, not ready)
            case effects.Upload(snapshots):
                for snapshot in snapshots:
                    self.world.soon(0.5, self._upload, self.machine, snapshot)
            case effects.SetCpuLayout(layout):
                self.host.layout = layout
            case effects.SetListings(changes, whole):
                listings = changes if whole else self.listings | changes
                self.listings = {its_id: listing for its_id, listing in listings.items() if listing}
            case effects.PublishPorts(ports):
                self.tcp_ports = ports
            case effects.SetSites(changes):
                sites = ({} if changes.whole else self.sites) | changes.sites
                self.sites = {host: site for host, site in sites.items() if site}
            case effects.Retain(wanted):
                self.retained = wanted

    def _set_outbound(self, changing, attempt, change):
        if not (self.machine and changing is self._changing and changing[attempt] is change):
            return
        problem = self.outbound_problem
        if (process := self.host.processes.get(attempt)) and not problem:
            problem = "frozen" if process.frozen and change.rule.allow else None
            process.launch = process.launch.with_outbound(change.rule)
        self.tell(events.OutboundSet(attempt, OutboundReport(change.number, problem)))
        if problem:
            self.world.later(1, self._set_outbound, changing, attempt, change)

    def _sample(self, machine, attempt, cpu_millis):
        if machine is self.machine and attempt in self._monitored:
            self.tell(events.Sampled(Sample(attempt=attempt, port=80, figures=self.figures, cpu_millis=cpu_millis)))
            self.world.later(1, self._sample, machine, attempt, self.cpu_millis)

    def _claim(self, actions, attempt, action):
        """Whether this action is still under way, in the agent that began it. If so, it now ends."""
        return (
            self.machine
            and actions is self._actions
            and action
            and actions.get(attempt) is action
            and actions.pop(attempt)
        )

    def _finish(self, actions, attempt, action):
        if self._claim(actions, attempt, action):
            try:
                if isinstance(action, Start) and action.launch.restore:
                    self._fetch(action.launch.restore.id)
                for each in action.launch.volumes if isinstance(action, Start) else ():
                    if each.origin and each.disk not in self.host.disks:
                        self._fetch(each.origin.id)
                event = events.ActionSucceeded(attempt, self.host.finish(attempt, action))
            except HostError as error:
                event = events.ActionFailed(attempt, Ending(error.reason, str(error)))
            self.tell(event)

    @property
    def saving(self):
        return [attempt for attempt, action in self._actions.items() if isinstance(action, TakeSave)]

    def _write_save(self, actions, attempt, action):
        if not (self.machine and actions is self._actions and actions.get(attempt) is action):
            return
        try:
            image = self.host.write_save(action, serving=self.router.has_requests(attempt))
        except HostError as error:
            self._end_save(actions, attempt, action, events.ActionFailed(attempt, Ending(error.reason, str(error))))
            return
        if isinstance(image, events.PutOff):
            self._end_save(actions, attempt, action, events.ActionSucceeded(attempt, image))
            return
        self.tell(events.SaveWritten(attempt))
        if self.machine and actions is self._actions:
            self._end_pause(attempt)
            self._unsynced[attempt] = image
            self.world.soon(0.2, self._sync_save, actions, attempt, action, image)

    def _sync_save(self, actions, attempt, action, image):
        if self.machine and actions is self._actions and actions.get(attempt) is action:
            try:
                event = events.ActionSucceeded(attempt, self.host.sync_save(image))
            except HostError as error:
                event = events.ActionFailed(attempt, Ending(error.reason, str(error)))
            self._end_save(actions, attempt, action, event)

    def _end_save(self, actions, attempt, action, event):
        if self._claim(actions, attempt, action):
            self._end_pause(attempt)
            self._unsynced.pop(attempt, None)
            self.tell(event)

    def _end_pause(self, attempt):
        if process := self.host.processes.get(attempt):
            process.paused = False
            self.host.set_frozen(attempt, process.frozen)

    def _pull(self, actions, attempt, action, pull, spent_s):
        if not (self.machine and actions is self._actions and actions.get(attempt) is action):
            return
        if spent_s <= pull.takes_s:
            self.world.later(1, self._pull, actions, attempt, action, pull, spent_s + 1)
            self.tell(events.StartProgressed(attempt, Progress("Pulling its image", spent_s * 2**20)))
        elif not pull.stalls:
            self.world.soon(0.2, self._finish, actions, attempt, action)
            self.tell(events.StartProgressed(attempt, None))

    def _fetch(self, snapshot):
        if snapshot in self.host.snapshots:
            return
        if self.cut_off or self.server.engine is None:
            raise HostError("the server is out of reach", Reason.SNAPSHOT_UNAVAILABLE)
        if snapshot in self.server.snapshots:
            self.host.snapshots[snapshot] = self.server.snapshots[snapshot]

    def _copy(self, machine, order):
        if machine is self.machine and order.snapshot in self._copying:
            self._copying.remove(order.snapshot)
            self.tell(events.VolumeCopied(self.host.copy(order, self.server.snapshots.get(order.base))))

    def _upload(self, machine, snapshot):
        if machine is not self.machine or snapshot not in self.host.snapshots:
            return
        if self.cut_off or not self.server.take_copy(snapshot, self.host.snapshots[snapshot]):
            self.world.later(1, self._upload, machine, snapshot)

    def _cancel(self, actions, attempt, action):
        if isinstance(action, TakeSave):
            self._end_save(actions, attempt, action, events.ActionCancelled(attempt))
        elif self._claim(actions, attempt, action):
            self.tell(events.ActionCancelled(attempt))

    def _exited(self, attempt):
        if self.machine and attempt in self._watched:
            self._watched.remove(attempt)
            event = events.Exited(attempt, self.host.processes[attempt].code)
            self.world.soon(0.002, self._tell_if_still, self.machine, event)

    def _discard(self, machine, artifacts):
        outcome = events.DiscardEnded([], [])
        for artifact in artifacts if machine is self.machine else ():
            try:
                self.host.discard(artifact)
                outcome.gone.append(artifact)
            except HostError:
                outcome.failed.append(artifact)
        self._tell_if_still(machine, outcome)

    def _tell_if_still(self, machine, event):
        if machine is self.machine:
            self.tell(event)
