"""A JSONL file with a line for each finished run, so that a benchmark can be stopped and started again."""

import json


def run_once(path, key, run):
    """Add `key` and the results of `run(**key)` to the file, unless it has that key already."""
    path.parent.mkdir(exist_ok=True)
    path.touch()
    if not any(key.items() <= json.loads(line).items() for line in path.read_text().splitlines()):
        print(line := json.dumps(key | run(**key)), flush=True)
        with path.open("a") as lines:
            print(line, file=lines)
