"""File formats, atomic writes, env state, and deferring Ctrl-C during updates. Importing this loads no torch."""
