"""Tells the native binder of a signature and its routes. It declines whatever it was not told."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._capture.results import Form
from aiogpu._capture.routes import Route
from aiogpu._capture.signature import Request, Signature
from aiogpu._capture.tree import Tree
from aiogpu._devices.device import Memory
from aiogpu._engine.engine import Engine
from aiogpu._pump import RequestBinder, Work
from aiogpu._work.plan import element_type


def configure(
    binder: RequestBinder, engine: Engine, signature: Signature, on_grant: Callable[[int], None]
) -> None:
    if signature.declared is not None and any(each.is_value for each in signature.leaves):
        return  # only the declared signature knows how many rows such a value is for
    arrays, slots = iter(enumerate(signature.leaves)), signature.slots

    def node(tree: Tree | None, constants: Any) -> Any:
        if tree is not None:
            return tree.kind, tree.keys, [node(each, constants) for each in tree.children]
        if next(constants):
            return None
        index, leaf = next(arrays)
        table = id(slots.table) if slots and slots.leaf == index else 0
        element, axes = leaf.element, [-1 if each is None else each for each in leaf.axes]
        host_dtype = element.host_dtype
        scalar_type = None if host_dtype is None else host_dtype.type
        return (
            element_type(element.name, element.dtype.itemsize),
            scalar_type,
            axes,
            leaf.is_value,
            table,
        )

    device = engine.device

    def allocate(nbytes: int, is_shared: bool) -> object:
        block = device.memory.cached_block(nbytes)
        if block is None and is_shared:  # have one in the pool's cache for the next time
            fill = functools.partial(device.memory.allocate, (nbytes,), np.dtype(np.uint8))
            engine.allocators.submit(fill, lambda *_: None)
        return block

    binder._configure(
        engine.frontend,
        node(signature.tree, iter(signature.is_constant)),
        [(each.sizes, index in signature.ragged) for index, each in enumerate(signature.axes)],
        signature.joins,
        (device.target.array_type, np.ndarray, device.target.ordinal),
        allocate,
        device.memory.current_stream,
        on_grant,
    )


def add_route(
    binder: RequestBinder,
    memory: Memory,
    signature: Signature,
    request: Request,
    route: Route,
    work: Work,
) -> None:
    """`work` has what all the route's requests are ordered by."""
    fixed = [size for shape in request.family.shapes for size in shape if size >= 0]
    work.set_request(route.bucket, 1, 1, [])
    outputs, build_on_device = [], None
    build: Callable[[Any], object] | None = None
    if route.results is not None and route.recording is not None:
        form = route.results.form
        for element, extents in zip(form.elements, route.results.extents or (), strict=True):
            own = [(e.extra, -1 if e.axis is None else e.axis, *e[2:]) for e in extents]
            outputs.append((element.dtype, element.dtype.itemsize, own))
        if any(each.host_dtype is not each.dtype for each in form.elements):
            build = functools.partial(form.build_on_host, signature.label)
        elif form.tree is not None or not outputs:
            build = form.build
        build_on_device = functools.partial(_build_from_blocks, memory, form)
    key = [*fixed, *request.bucket]
    binder._add_route(
        key, request.family.constants, route, work, outputs, build, build_on_device, route.may_grow
    )


def _build_from_blocks(memory: Memory, form: Form, parts: tuple[Any, ...]) -> Any:
    return form.build(
        [
            element.wrap(memory.array_in(block + (address - block.ptr), shape, element.dtype))
            for element, (shape, block, address) in zip(form.elements, parts, strict=True)
        ]
    )
