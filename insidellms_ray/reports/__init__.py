"""HTML and Markdown reports, and exports of stored rows."""
