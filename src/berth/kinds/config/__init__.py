"""Config and Secret: values that tasks refer to. `core.workloads.references` follows the references."""
