"""Limits above which input is rejected. docs/configs.md lists them."""

MAX_YAML_BYTES = 16 * 2**20
MAX_YAML_NODES = 2_000_000
"""Counted with every alias expanded."""
MAX_DEPTH = 64
"""The nesting depth of a config, an item or an output."""
MAX_ROW_BYTES = 16 * 2**20
"""The size of one dataset line or record, one rendered item, or one output."""
MAX_TEMPLATE_SECONDS = 5
"""The time that one template may take for one row."""
