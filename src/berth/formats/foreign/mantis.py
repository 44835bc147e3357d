"""Reads a Mantis job cluster as a Stream: a request to create one or to submit a job, or one that the API returned."""

import math
import re
from typing import Any

from berth.formats.foreign.context import COMMAND_MARK, Converted, ReadContext, manifest
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.mantis_stages import USER_METRIC, read_stage
from berth.formats.foreign.quartz import five_fields
from berth.model.errors import FieldPath, Invalid
from berth.validation.labels import check_labels
from berth.validation.wording import quoted

_WRAPPERS = ("jobDefinition", "jobClusterDefinition")
_VERSIONS = ("jars", "jobClusterConfigs")
_ARTIFACTS = ("jobJarFileLocation", "jobJarUrl", "url", "artifactName")
_MARKS = (*_WRAPPERS, *_VERSIONS, "schedulingInfo", "jobJarFileLocation", "jobSla", "jobMetadata")
_BOOKKEEPING = ("lastJobCount", "cronActive", "isReadyForJobMaster", "readyForJobMaster")
_UNWATCHED_S = 300

Fields = dict[FieldPath, Cursor]


def owns(document: dict[str, Any]) -> bool:
    if "apiVersion" in document:
        return False
    page = document.get("list")
    first = page[0] if isinstance(page, list) and page else document
    return isinstance(first, dict) and any(mark in first for mark in _MARKS)


def read(documents: list[Cursor], context: ReadContext) -> list[Converted]:
    converted = []
    for document in documents:
        if document["list"]:
            document.set_subject("Mantis job clusters")
            document.skip("prev", "total")
            document["next"].warn("this is one page of several, and Berth does not fetch the others.")
            converted += [_stream(each, context) for each in document["list"]]
        else:
            document.set_subject("Mantis job cluster")
            if isinstance(name := _definition(document)["name"].value, str):
                document.set_subject(f"Mantis job cluster {quoted(name)}")
            converted.append(_stream(document, context))
    return converted


def _definition(cluster: Cursor) -> Cursor:
    return cluster.first(*_WRAPPERS) or cluster


def _stream(cluster: Cursor, context: ReadContext) -> Converted:
    if cluster["jobMetadata"]:
        cluster.refuse("this is the record of one job. Export its cluster, from /api/v1/jobClusters/NAME.")
    job = _definition(cluster)
    for cursor in (cluster, job):
        cursor.skip(*_BOOKKEEPING)
        if (disabled := cursor.first("disabled", "isDisabled")).boolean():
            disabled.refuse("Berth would start this disabled cluster. Write false to run it, or leave it out.")
    name, version = _name(job["name"]), _latest(job)
    fields: Fields = {("metadata", "name"): job["name"]}
    parameters = _parameters(job["parameters"], fields)
    spec = {
        "stages": _stages(name, version, parameters, context, fields),
        "parameters": parameters,
        "drain": _drain(job.first("migrationConfig", "workerMigrationConfig")),
        **_schedule(job, fields),
        **_ends(job),
    }
    return Converted(manifest("Stream", name, spec, labels=_labels(job["labels"])), cluster, fields)


def _name(cursor: Cursor) -> str:
    name = re.sub(r"[+=:;.]", "-", cursor.text())  # Mantis allows these too.
    if name != cursor.text():
        cursor.warn(f'a name in Berth has only letters, digits, "-" and "_", so the stream is {quoted(name)}.')
    return name


def _latest(job: Cursor) -> Cursor:
    """The version that a new job would run. A request is its own only version."""
    if not (versions := job.first(*_VERSIONS).items()):
        return job
    wanted = job["latestVersion"].text(None)
    latest = max(reversed(versions), key=lambda each: (each["version"].value == wanted, each["uploadedAt"].integer(0)))
    for each in versions:
        if each is not latest:
            each.warn("only the latest version is read.")
    return latest


def _stages(
    name: str, version: Cursor, parameters: dict[str, str], context: ReadContext, fields: Fields
) -> list[dict[str, Any]]:
    written = version["schedulingInfo"]["stages"]
    numbered = {}
    for key, cursor in written.entries().items():
        if not re.fullmatch(r"0|[1-9][0-9]{0,3}", key):
            cursor.refuse("a stage is named by its number. Write 1 for the first.")
        if key == "0":
            cursor.warn("stage 0 is Mantis's autoscaler. Berth's server does its work, so no worker runs for it.")
        else:
            numbered[int(key)] = cursor
    if not numbered:
        written.refuse("there is no stage to run. Add stage 1, or use the JSON of the job's cluster.")
    stages = []
    for index, (number, cursor) in enumerate(sorted(numbered.items())):
        stage: dict[str, Any] = {"name": f"stage-{number}", **read_stage(cursor, parameters)}
        stage["task"] |= _program(name, number, version, context)
        stages.append(stage)
        here = ("spec", "stages", index)
        fields[here] = cursor
        fields[*here, "workers"] = cursor["numberOfInstances"]
        fields[*here, "task", "resources"] = cursor["machineDefinition"]
        fields[*here, "autoscale"] = cursor["scalingPolicy"]
    fields["spec", "stages"] = written
    return stages


def _program(name: str, number: int, version: Cursor, context: ReadContext) -> dict[str, Any]:
    """What runs in place of the artifact: `--command`, the image that `--image` swaps it for, or both."""
    artifact = version.first(*_ARTIFACTS)
    version.skip(*_ARTIFACTS)
    location = artifact.text("")
    old = next((each for each in (location, location.rpartition("/")[2]) if each in context.images), None)
    image = context.override_image(old) if old else None
    command = context.command(name, f"stage-{number}")
    if not (command or image):
        if context.verb in ("apply", "convert"):
            left = "" if context.verb == "apply" else f", or fill in {COMMAND_MARK}"
            which = f" for stage {number}" if context.commands else ""
            hint = f'Name the program{which} with --command "PROGRAM ARGUMENT..."{left}.'
            context.incomplete(artifact, f"Berth cannot run a Java artifact. {hint}")
        command = [COMMAND_MARK]
    return {"image": image, "command": command}


def _parameters(cursor: Cursor, fields: Fields) -> dict[str, str]:
    parameters: dict[str, str] = {}
    for each in cursor:
        name = each["name"].text()
        if name in parameters:
            fields["spec", "parameters", name].warn(f"a later value of {quoted(name)} takes its place.")
        elif name.startswith(("mantis.", "MANTIS_")) and name != USER_METRIC:
            each.warn(f"{quoted(name)} is passed to the program, and sets nothing in Berth.")
        parameters[name] = each["value"].text("")
        fields["spec", "parameters", name] = each
    return parameters


def _labels(cursor: Cursor) -> dict[str, str]:
    labels: dict[str, str] = {}
    for each in cursor:
        name, value = each["name"].text(), each["value"].text("")
        try:
            labels |= check_labels({name.lstrip("_"): value})
        except Invalid as error:
            each.warn(f"the label {quoted(name)} is left out: {error.message}")
        if name == "_mantis.resourceCluster":
            each.warn(f"{quoted(name)} is only a label here. To choose nodes, give the stream a `nodeSelector`.")
    return labels


def _drain(migration: Cursor) -> dict[str, str] | None:
    if not migration:
        return None
    singly = migration["strategy"].choice({"ONE_WORKER": True, "PERCENTAGE": False}, False)
    text = migration["configString"]
    per_cent, interval_ms = 25, 60_000
    try:
        for config in text.embedded() if text.text("").strip() else ():
            interval_ms = config["intervalMs"].integer(interval_ms)
            per_cent = per_cent if singly else math.ceil(config["percentToMove"].number(per_cent))
    except Invalid:
        per_cent, interval_ms = 10, 60_000  # As Mantis does.
        text.warn(f"this cannot be read, so a drain moves {'one' if singly else '10%'} of the workers each minute.")
    every = f"{interval_ms}ms" if interval_ms % 1000 else f"{interval_ms // 1000}s"
    return {"workers": "1" if singly or per_cent < 1 else f"{min(per_cent, 100)}%", "every": every}


def _schedule(job: Cursor, fields: Fields) -> dict[str, Any]:
    stored = job["sla"]
    sla = stored or job
    least, most = (stored["min"], stored["max"]) if stored else (job["slaMin"], job["slaMax"])
    cron = sla["cronSpec"]
    overlap = sla["cronPolicy"].choice({"KEEP_EXISTING": None, "KEEP_NEW": "replace", "": None}, None)
    if cron.text("").strip():
        for bound in (least, most):  # A schedule overrides them in Mantis too.
            bound.skip()
        fields["spec", "schedule"] = cron
        return {"schedule": five_fields(cron), "overlap": overlap}
    if least.integer(0) > 1:
        least.refuse("a Stream is one job. Write 1, and add workers or apply a copy under another name.")
    if most.integer(0) > 1:
        most.warn("a Stream is one job, which a new version replaces once all its workers run.")
    return {}


def _ends(job: Cursor) -> dict[str, str | None]:
    sla = job["jobSla"]
    sla.skip("slaType")  # Its one value, Lossy, is what Berth gives.
    if not sla["userProvidedType"].value:
        sla.skip("userProvidedType")
    if sla["minRuntimeSecs"].integer(0):
        sla["minRuntimeSecs"].warn()
    limit_s, unwatched_s = sla["runtimeLimitSecs"].integer(0), job["subscriptionTimeoutSecs"].integer(0)
    transient = sla["durationType"].choice({"Perpetual": False, "Transient": True}, False)
    return {
        "timeLimit": f"{limit_s}s" if limit_s > 0 else None,
        "endWhenUnwatched": f"{unwatched_s if unwatched_s > 0 else _UNWATCHED_S}s" if transient else None,
    }
