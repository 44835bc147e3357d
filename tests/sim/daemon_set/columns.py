from berth.kinds.table_cells import Display, field, node_names
from berth.model.names import Kind

DISPLAYS = {Kind.DAEMON_SET: Display({"READY": field("status", "ready")}, wide={"NODES": node_names})}
