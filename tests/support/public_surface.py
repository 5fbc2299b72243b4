"""Lists everything public, one thing a line, as `name` or `name: how it is declared`.

`python tests/support/public_surface.py` prints the list for the aiogpu that Python finds.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import typing

MODULES = ("", ".asgi", ".metrics", ".ops", ".ray", ".testing", ".testing.fixtures")
COMMANDS = ("info", "compile", "inspect")
# Only aiogpu makes these, so their constructors may change.
RESULTS = {
    *("ActorStatus", "BoundKernel", "DeviceProperties", "Graph", "Kernel", "KernelInfo"),
    *("LaunchFuture", "Stats", "Stream"),
}
PROTOCOLS = {
    f"__{name}__"
    for name in ("aenter", "aexit", "call", "contains", "cuda_stream", "getitem", "iter")
}


def surface():
    return python_names() | command_line() | service_routes()


def python_names():
    modules = [importlib.import_module(f"aiogpu{name}") for name in MODULES]
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in module.__all__
    }
    found = {}
    for path, value in exported.items():
        if not inspect.isclass(value):
            found[path] = _declaration(value)
        elif issubclass(value, BaseException):
            bases = {base.__name__ for base in value.__mro__[1:]} - {"BaseException", "object"}
            found |= {path: ""} | {f"{path} is a {base}": "" for base in sorted(bases)}
        else:
            found[path] = "" if path.rpartition(".")[2] in RESULTS else _signature(value)
            found |= _members(path, value, list(exported.values()))
    return found


def command_line():
    from aiogpu.__main__ import main

    found = {}
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        flags = re.findall(r"(?:^  |, )(--?[\w-]+)", text.getvalue(), re.MULTILINE)
        found |= {f"aiogpu {command} {flag}": "" for flag in flags}
    return found


def service_routes():
    from examples.service import app, with_aiohttp

    routes = [(method, route.path) for route in app.router.routes for method in route.methods]
    found = {f"examples.service {method} {path}": "" for method, path in routes}
    for route in with_aiohttp.create_app().router.routes():
        found[f"examples.service.with_aiohttp {route.method} {route.resource.canonical}"] = ""
    return found


def _members(path, kind, exported):
    """A class's members, and those of the records that they hold or return, after `->`."""
    names = set()
    for base in filter(_is_ours, kind.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
    found = {}
    for name in sorted(name for name in names if name[0] != "_" or name in PROTOCOLS):
        member = getattr(kind, name, None)
        found[f"{path}.{name}"] = "" if name in PROTOCOLS - {"__call__"} else _declaration(member)
        for record in _records(_type_of(kind, name, member)):
            if record not in exported:
                found |= _members(f"{path}.{name}->", record, [*exported, record])
    return {name.replace("->.", "->"): each for name, each in found.items()}


def _type_of(kind, name, member):
    member = member.fget if isinstance(member, property) else member
    function = inspect.isfunction(member)
    with contextlib.suppress(NameError):  # a name that is imported only for the type checker
        return typing.get_type_hints(member if function else kind).get(
            "return" if function else name
        )


def _records(hint):
    if _is_ours(hint) and (dataclasses.is_dataclass(hint) or hasattr(hint, "_fields")):
        yield hint
    for argument in typing.get_args(hint):
        yield from _records(argument)


def _is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("aiogpu")


def _declaration(value):
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return ""
    return ("async " if inspect.iscoroutinefunction(value) else "") + _signature(value)


class _Text(str):
    __repr__ = str.__str__


def _signature(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and inspect.isclass(default):
            default = _Text(default.__name__)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature([each for each in parameters if each.name != "self"]))


if __name__ == "__main__":
    for name, declaration in surface().items():
        print(f"{name}: {declaration}" if declaration else name)
