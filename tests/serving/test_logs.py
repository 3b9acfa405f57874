import json
import subprocess
import sys

PROGRAM = """
import logging, sys
from kvmesh_serving.logs import configure_logs
configure_logs(sys.argv[1])
logging.getLogger("library").info("chatter")
try:
    raise ValueError("bad\\nforged record")
except ValueError:
    logging.getLogger("kvmesh_node").exception("model %s", "a\\n\\x1b[2J\\u2028é")
"""


def logged(log_format):
    return subprocess.run([sys.executable, "-c", PROGRAM, log_format], capture_output=True, text=True).stderr


def test_a_json_record_is_one_line_that_keeps_its_text():
    (line,) = logged("json").splitlines()
    record = json.loads(line)
    assert (record["level"], record["logger"]) == ("error", "kvmesh_node")
    assert record["message"] == "model a\n\x1b[2J\u2028é" and "ValueError" in record["exception"]


def test_text_cannot_forge_a_record_or_drive_the_terminal():
    first, *rest = logged("text").splitlines()
    assert first.endswith(r"kvmesh_node: model a\n\x1b[2J\u2028é")
    assert rest and all(line.startswith("  ") for line in rest)
