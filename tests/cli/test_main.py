"""What the command does with no server: its errors, its files, and its documentation."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvmesh_api.admin import Admin
from kvmesh_api.errors import InvalidRequest
from kvmesh_cli.__main__ import COMMANDS, build
from kvmesh_cli.prompts import Prompt, parse_tokens, read_text
from support.cli import clean_environment, cli
from support.fuzzing import mutated_texts

DOCS = Path(__file__).parents[2] / "docs"


def run_after(preamble, *arguments):
    program = f"import sys; {preamble}; from kvmesh_cli.__main__ import main; main()"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment())


def test_help_lists_every_command():
    assert set(re.findall(r"^  ([a-z]+) ", cli().text.partition("Commands:")[2], re.M)) == set(COMMANDS)
    assert "--all-nodes" in cli("clear", "-h").text
    assert re.fullmatch(r"kvmesh \d\S+\n", cli("--version").text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("statsu", "No such command"),
        ("node --host-memory lots", "'lots' is not a size"),
        ("node --listen 7400", "HOST:PORT"),
        ("node --policy fifo", "density"),
        ("controller", "--listen"),
        ("status", "start one with `kvmesh node`"),
        ("status --socket /" + "long/" * 30, "too long"),
        ("status --timeout nan", "timeout"),
        ("status --node a", "--node needs --controller"),
        ("status --controller=", "no address"),
        ("status --address=", "no address"),
        ("bench --size 32MiB --disk /nonexistent", "not a directory"),
        ("status -x", "-x. See `kvmesh status --help`"),
        ("link", "connect, check or disconnect"),
        ("link 127.0.0.1:1", "connect, check or disconnect"),
        ("clear --tier ram", "choose gpu, host, disk\n"),
        ("delete --salt=", "--salt is empty"),
        ("clear --model=", "--model is empty"),
        ("delete", "--model or --salt"),
        ("delete --tokens 1,2", "add --model"),
        ("delete --model m --tokens=", "no tokens"),
        ("delete --model m --text=", "no tokens"),
        ("pin --model m", "exactly one"),
        ("pin --model m --tokens 1 --text a", "exactly one"),
        ("pin --model m --tokens-file /nonexistent", "No such file"),
        ("prefetch --tokens 1", "--model"),
        ("locate --model m --tokens 1", "needs --controller"),
        ("link check nowhere", "HOST:PORT"),
        ("bench --size 1KiB", "32 MiB to"),
    ],
)
def test_a_mistake_gets_one_clear_line(arguments, message):
    assert message in cli(*arguments.split()).error


@pytest.mark.parametrize(
    "command",
    [
        "certs",
        "node --disk-size 1GiB --disk",
        "node --socket",
        "controller --listen 127.0.0.1:0 --etcd-tls",
        "up --directory",
        "up --socket",
        "bench --disk",
        "status --socket",
        "status --tls",
        "pin --model m --tokens-file",
        "pin --model m --text-file",
    ],
)
def test_an_empty_path_is_not_taken_for_the_current_directory(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "the path is empty" in cli(*command.split(), "").error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("where", [{"address": ""}, {"controller": ""}, {"controller": []}])
def test_an_empty_address_is_not_taken_for_this_machines_node(where):
    with pytest.raises(InvalidRequest, match="no address"):
        Admin(**where)


def test_the_disk_variable_is_split_at_colons_only(monkeypatch):
    monkeypatch.setenv("KVMESH_DISK", "/mnt/a b:/mnt/c")
    disks = build(["node"]).commands["node"].make_context("node", []).params["disk"]
    assert list(disks) == [Path("/mnt/a b"), Path("/mnt/c")]


def test_a_missing_extra_is_named():
    result = run_after("sys.modules['typer'] = None", "status")
    assert result.returncode == 1
    assert (
        result.stderr == "error: this command needs typer, which is not installed; run: pip install 'kvmesh[server]'\n"
    )


def test_an_admin_command_imports_nothing_slow():
    result = run_after("import atexit; atexit.register(lambda: print(*sys.modules))", "status")
    assert "grpc" in result.stdout.split()
    assert not {"numpy", "rich", "torch", "kvmesh_node", "prometheus_client"} & set(result.stdout.split())


@pytest.mark.parametrize(
    "data", [b"1,22,3", b"[1, 22, 3]\n", b"\xef\xbb\xbf1\r\n22\r\n\r\n3\r\n", b'"1";"22";"3";;\r', b"\n [\n1\t22 3\n]"]
)
def test_a_token_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "tokens").write_bytes(data)
    assert Prompt(tokens_file=tmp_path / "tokens").read("m") == [1, 22, 3]


@pytest.mark.parametrize("flaw", [b"-3", b"3.0", b"token", b"[3]", b"30 003", b"2147483648", b"\xe9", b"3\0"])
def test_a_flaw_in_a_token_file_is_named_by_its_line(tmp_path, flaw):
    (tmp_path / "tokens").write_bytes(b"1\r\n\r\n" + flaw + b"\r\n4")
    with pytest.raises(InvalidRequest, match="tokens, line 3"):
        Prompt(tokens_file=tmp_path / "tokens").read("m")


@pytest.mark.parametrize("text", ["0,101\n1,2002", "1,,2", ",1", "1;2 345;6", '"1,234"', "[[1, 2], [3]]"])
def test_a_table_or_a_gap_is_not_taken_for_a_prefix(text):
    with pytest.raises(InvalidRequest, match="line 1"):
        parse_tokens(text, "tokens")


def test_a_text_file_from_windows_reads_like_the_clean_one(tmp_path):
    (tmp_path / "prompt").write_bytes("\ufeffcafé\r\n\r\nend".encode())
    assert read_text(tmp_path / "prompt") == "café\n\nend"


def test_fuzzed_token_lists_keep_every_number_or_are_refused():
    for text in mutated_texts(["[1, 22, 333]", "1\n22\n333\n"], seed=6):
        try:
            assert parse_tokens(text, "x") == [int(number) for number in re.findall(r"\d+", text)]
        except InvalidRequest as error:
            assert "line" in str(error)


def test_the_configuration_page_has_every_flag_and_variable():
    sections = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (DOCS / "configuration.md").read_text(), re.M | re.S))
    pages = {name: [f"`kvmesh {name}`", "Every server"] for name in ("node", "controller", "gateway")}
    pages |= {"up": ["`kvmesh up`"], "doctor": ["Every admin command"]}
    commands = build(list(COMMANDS)).commands
    for name, titles in pages.items():
        rows = re.findall(r"^\| `(--\S+)` \| (?:`(\w+)` )?\| (.*?) \|", "".join(map(sections.get, titles)), re.M)
        options = {option.opts[0]: option for option in commands[name].params}
        assert {row[:2] for row in rows} == {(flag, option.envvar or "") for flag, option in options.items()}, name
        for flag, _, default in rows:
            if options[flag].default and not isinstance(options[flag].show_default, str):
                assert default == f"`{options[flag].default}`", flag
