"""A Config or a Secret is only stored."""

from berth.core.policy.base import Policy
from berth.core.records.objects import DataRecord
from berth.model.names import Kind


class DataPolicy(Policy[DataRecord]):
    record = DataRecord


POLICIES = {Kind.CONFIG: DataPolicy(), Kind.SECRET: DataPolicy()}
