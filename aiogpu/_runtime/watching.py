"""Reloads a module whenever its files change."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiogpu._engine.engine import Engine
from aiogpu._errors import AiogpuError, ArgumentError, CompileError
from aiogpu._program.module import Module
from aiogpu._program.source import Source

Reload = Callable[[Module], Awaitable[None]]

_log = logging.getLogger("aiogpu")
_RESCAN_MILLISECONDS = 500


async def watch(engine: Engine, reload: Reload, module: Module) -> None:
    if not module.files:
        raise ArgumentError("watch: the module has no file. Use Module.from_file.")
    try:
        from watchfiles import awatch
    except ImportError:
        raise AiogpuError("watch needs watchfiles. Run `pip install watchfiles`.") from None

    seen = None  # so that an edit from before the watch began counts too
    refused: object = None
    while True:
        files = module.files
        # Editors replace files rather than write to them, so watch the folders.
        folders = {each.parent for each in files if each.parent.is_dir()} or {Path("/")}
        changes = awatch(
            *folders,
            watch_filter=None,
            recursive=False,
            rust_timeout=_RESCAN_MILLISECONDS,
            yield_on_timeout=True,
        )
        async with contextlib.aclosing(changes):
            async for _ in changes:
                engine.check_usable("watch")
                if seen != (seen := _stamps(files)):
                    refused = await _reload_if_changed(engine, reload, module, None)
                elif refused is not None:  # the repair may be in a file that is not watched yet
                    refused = await _reload_if_changed(engine, reload, module, refused)
                if module.files != files:
                    break


async def _reload_if_changed(
    engine: Engine, reload: Reload, module: Module, refused: object
) -> object:
    """Returns what it refuses, if anything. Given that back, it does not try the same again."""
    content: object = None
    try:
        fresh = await engine.loaders.call(lambda: module._read_again(None))
        content = _content(fresh)
        if content == refused:
            return refused
        if content != _content(module._source):
            await reload(module)
            _log.info("Reloaded %s", fresh.name)
    except (ArgumentError, CompileError) as error:
        content = content or str(error)
        if content != refused:
            _log.error("Not reloaded, so the old code still serves: %s", error)
        return content
    return None


def _content(source: Source) -> object:
    return source.text, source.headers, source.images


def _stamps(files: tuple[Path, ...]) -> list[tuple[int, int, int] | None]:
    def stamp(path: Path) -> tuple[int, int, int] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    return [stamp(each) for each in files]
