"""Quotas in the CLI's tables."""

from berth.kinds.table_cells import Display, field
from berth.model.names import Kind

DISPLAYS = {Kind.QUOTA: Display({"NETWORK": field("spec", "network")}, hidden=("SEEN",))}
