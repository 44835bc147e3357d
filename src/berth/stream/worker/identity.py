"""A worker's place in its stream, which its node passes in the environment."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from berth.model.api.streams import KEY_VARIABLE
from berth.model.errors import Invalid


@dataclass(frozen=True, kw_only=True)
class WorkerIdentity:
    stream: str
    namespace: str
    generation: int
    stage: str
    index: int
    attempt: str
    host: str
    port: int
    parameters: Mapping[str, str]
    key: str = field(repr=False)

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> Self:
        try:
            return cls(
                stream=environment["BERTH_STREAM"],
                namespace=environment["BERTH_NAMESPACE"],
                generation=int(environment["BERTH_GENERATION"]),
                stage=environment["BERTH_STAGE"],
                index=int(environment["BERTH_INDEX"]),
                attempt=environment["BERTH_ATTEMPT"],
                host=environment["BERTH_HOST"],
                port=int(environment["PORT"]),
                parameters=json.loads(environment["BERTH_PARAMETERS"]),
                key=environment[KEY_VARIABLE],
            )
        except KeyError as error:
            cause = f"{error.args[0]} is not set, so this is no worker of a stage with a heartbeat."
            raise Invalid(f"{cause} Use `berth stream run FILE`, or add --local.") from None
