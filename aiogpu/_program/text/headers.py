"""Takes a source's own headers into its snapshot."""

import os
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from aiogpu._program.scan import strip_comments
from aiogpu._program.source import Source
from aiogpu._program.text.files import MAX_SOURCE_BYTES, check_size, decode_text, read_file

_INCLUDE = re.compile(
    r"""(?:^[ \t]*\#[ \t]*include\b|__has_include[ \t]*\() [ \t]*
        (?: "(?P<quoted>[^"\n]+)" | <(?P<angled>[^>\n]+)> | \w )""",
    re.MULTILINE | re.VERBOSE,
)
_ABSOLUTE_INCLUDE = re.compile(r'(include[ \t(]*)(?:"(/[^"\n]+)"|<(/[^">\n]+)>)')
_PRE_INCLUDE_OPTION = re.compile(r'(-include|--pre-include)[= ]([^"\r\n]+)')


def split_forced_includes(options: Iterable[str]) -> tuple[str, list[str]]:
    """The `--pre-include` options as `#include` lines, and the other options."""
    lines, others = "", []
    for option in options:
        if match := _PRE_INCLUDE_OPTION.fullmatch(option):
            lines += f'#include "{match[2]}"\n'
        else:
            others.append(option)
    return lines, others


def with_headers(source: Source, directory: str) -> Source:
    """Take in every header that an `#include` could reach, whatever the `#if`s say."""
    text = split_forced_includes(source.options)[0] + (source.text or "")
    headers: dict[str, str] = {}
    computed = needs_directory = False
    total = len(text)
    pending = [(text, directory)]
    while pending:
        including, beside = pending.pop()
        for name, quoted in _includes(including):
            if name is None or "\0" in name:
                computed = True
                continue
            if absolute := os.path.isabs(name):
                name = _through_links(name)
            near = [beside] if quoted or absolute else []
            paths = (os.path.join(place, name) for place in (*near, *source.include_dirs))
            found = next(filter(os.path.isfile, paths), None)
            if found is None:
                computed |= absolute  # it may be there by the time of the compile
                continue
            if including is text and near and found == os.path.join(directory, name):
                needs_directory = True
            path = os.path.abspath(found)
            if path not in headers:
                headers[path] = decode_text(read_file(found, lambda _: MAX_SOURCE_BYTES))
                total += len(headers[path])
                check_size(f"{source.name} with its headers", total, MAX_SOURCE_BYTES)
                pending.append((headers[path], os.path.dirname(found)))  # links and all
    # Without the directory where it is not needed, the cache serves the same text from any place.
    used = directory if needs_directory or computed else None
    source = replace(source, headers=headers, directory=used, computed_includes=computed)
    return _without_absolute_includes(source, directory)


def _includes(text: str) -> Iterator[tuple[str | None, bool]]:
    """Each included name, or None where a macro gives it, and whether it is in quotes."""
    if "include" in text:
        for match in _INCLUDE.finditer(strip_comments(text)):
            yield match["quoted"] or match["angled"], bool(match["quoted"])


def _without_absolute_includes(source: Source, directory: str) -> Source:
    """An absolute path would lead the compiler past the snapshot, to the file on disk."""
    known = source.headers

    def in_text(text: str, beside: str) -> str:
        def respell(match: re.Match[str]) -> str:
            name = _relative(match[2] or match[3], beside, known)
            return match[0] if name is None else f'{match[1]}"{name}"'

        return _ABSOLUTE_INCLUDE.sub(respell, text)

    def in_option(option: str) -> str:
        match = _PRE_INCLUDE_OPTION.fullmatch(option)
        name = match and _relative(match[2], directory, known)
        return f"{match[1]}={name}" if match and name else option

    return replace(
        source,
        as_written=source.text,
        text=in_text(source.text or "", directory) if known else source.text,
        options=tuple(map(in_option, source.options)),
        headers={path: in_text(text, os.path.dirname(path)) for path, text in known.items()},
    )


def _relative(name: str, beside: str, known: Container[str]) -> str | None:
    if not os.path.isabs(name) or "\0" in name or (path := _through_links(name)) not in known:
        return None
    relative = os.path.relpath(path, beside)
    return None if re.search('["\r\n]', relative) else relative


def _through_links(path: str) -> str:
    """The copies have no links. A linked file stays, since a compiler searches beside the link."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)
