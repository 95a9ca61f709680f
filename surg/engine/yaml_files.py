"""Reads and writes YAML. Every file that users write goes through the one loader here."""

import re
from pathlib import Path
from typing import IO, Any

import yaml

from surg.errors import UserError

MAX_FILE_BYTES = 1 << 20
NO_BREAK_SPACES = "\u00a0\u2007\u202f"
QUOTING_ADVICE = "Put text in quotes if it holds ': ' or '#', or starts with a bracket"


# Not ruamel.yaml: it reads `yes` as text, which breaks users' files, and writes 9× slower.
class _Loader(yaml.SafeLoader):
    """Reads a file the way it looks, where YAML 1.1 would surprise its author."""

    def peek(self, index: int = 0) -> str:
        """Treat no-break spaces as separators, since text pasted from a web page has them."""
        character: str = super().peek(index)
        return " " if character in NO_BREAK_SPACES else character

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        """Read 042 as 42, not as an octal number."""
        return int(node.value) if node.value.isdecimal() else super().construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a repeated key, where PyYAML would silently keep the last value."""
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"'{key.value}' is repeated on line {line}")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
# YAML 1.1 reads 1e-3 as text, and researchers write learning rates that way.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


class _TextLoader(_Loader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's own attribute)


def parse_yaml(source: str | IO[bytes], *, text_only: bool = False) -> Any:
    """Parse a YAML document. With `text_only`, even `no` and `12` are read as text."""
    return yaml.load(source, _TextLoader if text_only else _Loader)


def read_yaml(path: Path, *, text_only: bool = False) -> dict[str, Any]:
    """Read a YAML file that holds a mapping.

    Raises:
        UserError: The file is missing, too large or invalid. The message names the line.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is over 1 MB, which is too large for a file of settings.")
        with path.open("rb") as file:
            content = parse_yaml(file, text_only=text_only)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not text in UTF-8. Save it in that encoding.") from error
    except yaml.YAMLError as error:
        problem = str(error).replace(f'in "{path}", ', "at ")
        one_line = " ".join(problem.split())
        raise UserError(
            f"{path} is not valid YAML: {one_line}. Indent with spaces. {QUOTING_ADVICE}."
        ) from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply for a file of settings.") from error
    except ValueError as error:  # a repeated key, or an impossible date
        raise UserError(f"{path}: {error}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form 'key: value'.")
    return content


def format_yaml(content: object, width: int | None = None) -> str:
    """Return YAML text that keeps the order of keys, and letters outside ASCII."""
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(content, Dumper=dumper, sort_keys=False, allow_unicode=True, width=width)
