"""The flags that name a prefix, and the files behind them."""

import os
import re
import string
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import MAX_TOKENS
from kvmesh_cli.flags import named_path

_MAX_FILE_CHARACTERS = 16 * MAX_TOKENS
_WORD = re.compile(r"(\S+)")
_CELL = re.compile(r"(?!\Z)\s*+([^,;]*+)[,;]?")
_TOKEN = re.compile(r'("?)(0|[1-9][0-9]{0,9})\1')

Model: TypeAlias = Annotated[str, typer.Option("--model", metavar="NAME", help="The model's served name.")]
Salt: TypeAlias = Annotated[str, typer.Option("--salt", metavar="SALT", help="The tenant's cache salt.")]
Adapter: TypeAlias = Annotated[str, typer.Option("--adapter", metavar="ID", help="A LoRA adapter's fingerprint.")]


def _file_option(help: str) -> Any:
    return typer.Option(metavar="FILE", parser=named_path, help=help)


@dataclass(frozen=True)
class Prompt:
    """The ways to give a prefix. To an admin command that takes one, each field is a flag."""

    tokens: Annotated[str | None, typer.Option(metavar="IDS", help="Token ids, as 1,2,3.")] = None
    tokens_file: Annotated[Path | None, _file_option("A file of token ids; - is standard input.")] = None
    text: Annotated[str | None, typer.Option("--text", metavar="TEXT", help="The prompt, as text.")] = None
    text_file: Annotated[Path | None, _file_option("A UTF-8 text file; - is standard input.")] = None
    tokenizer: Annotated[str, typer.Option(metavar="NAME|DIR", help="For text. Default: the model's name.")] = ""

    @property
    def sources(self) -> int:
        return sum(source is not None for source in (self.tokens, self.tokens_file, self.text, self.text_file))

    def read(self, model: str) -> list[int]:
        """The token ids of whichever one source was given."""
        if self.sources != 1:
            raise InvalidRequest("name the prefix with exactly one of --tokens, --tokens-file, --text and --text-file")
        if self.tokens is not None:
            return parse_tokens(self.tokens, "--tokens")
        if self.tokens_file:
            return parse_tokens(read_text(self.tokens_file), str(self.tokens_file))
        text = read_text(self.text_file) if self.text_file else _checked_text(self.text or "", "--text")
        # A tokenizer may give even an empty text a first token, which would then pass for a prefix.
        return tokenize(text, self.tokenizer or model) if text else []


def tokenize(text: str, tokenizer: str) -> list[int]:
    """The ids that an engine gives a completion's prompt."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        from transformers import AutoTokenizer
    except ModuleNotFoundError:
        raise InvalidRequest("text needs a tokenizer; run `pip install transformers`, or give token ids") from None
    try:
        encoder = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidRequest(
            f"the tokenizer {tokenizer!r} cannot be loaded ({reason}); give --tokenizer a directory or a hub name"
        ) from None
    return list(encoder.encode(text))


def parse_tokens(text: str, source: str) -> list[int]:
    """One sequence of ids, in square brackets or not.

    Commas or semicolons, if there are any, must stand between all of the ids. Otherwise a table of several columns, a
    missing cell or "30 003" would be read as some other prefix.
    """
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if text.startswith("[", start) and text.endswith("]", 0, end):
        start, end = start + 1, end - 1
    body = text[:end].rstrip(",;" + string.whitespace)
    cells = _CELL if "," in body or ";" in body else _WORD
    tokens: list[int] = []
    for cell in cells.finditer(body, start):
        token = _TOKEN.fullmatch(cell[1].rstrip())
        if not token or (value := int(token[2])) >= 1 << 31:
            line = text.count("\n", 0, cell.start(1)) + 1
            raise InvalidRequest(
                f"{source}, line {line}: {cell[1][:40]!r} is not a token id; "
                "give one list of whole numbers below 2**31, with the same separator throughout"
            )
        if len(tokens) == MAX_TOKENS:
            raise InvalidRequest(f"{source} has more tokens than the limit of {MAX_TOKENS}")
        tokens.append(value)
    return tokens


def read_text(path: Path) -> str:
    """A file's text, without a byte-order mark and with any line ending read as a line feed."""
    is_stdin = path == Path("-")
    try:
        source = sys.stdin.fileno() if is_stdin else path
        with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=not is_stdin) as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    if len(text) > _MAX_FILE_CHARACTERS:
        raise InvalidRequest(f"{path} is longer than the limit of {_MAX_FILE_CHARACTERS} characters")
    return _checked_text(text, str(path))


def _checked_text(text: str, source: str) -> str:
    if flaw := re.search("[\0\udc80-\udcff]", text):
        line = text.count("\n", 0, flaw.start()) + 1
        raise InvalidRequest(f"{source}, line {line}: this is not UTF-8 text; convert it to UTF-8")
    return text
