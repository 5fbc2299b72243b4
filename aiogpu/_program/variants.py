"""What a caller may add to a kernel: launch attributes, and a signature that its code lacks."""

import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from aiogpu._errors import ArgumentError
from aiogpu._program.binary import declared
from aiogpu._program.function import Function, Triple


class Variant(NamedTuple):
    cooperative: bool = False
    cluster: Triple | None = None
    signature: str | None = None

    def with_attributes(self, name: str, cooperative: Any, cluster: Any) -> "Variant":
        if not isinstance(cooperative, bool | np.bool_):
            raise ArgumentError(f"{name}: cooperative is {cooperative!r}. Pass True or False.")
        size = self.cluster if cluster is None else _cluster_size(name, cluster)
        return Variant(self.cooperative or bool(cooperative), size, self.signature)

    def with_signature(self, name: str, signature: Any) -> "Variant":
        if not isinstance(signature, str):
            raise ArgumentError(f'{name}: signature is {signature!r}. Pass "float* x, int n".')
        declared.parse(name, signature)
        return self._replace(signature=signature)

    def apply(self, function: Function) -> Function:
        """The function as this variant launches it. Blocks."""
        name = function.signature.name
        if self.signature is not None:
            stated = declared.fit(declared.parse(name, self.signature), function.signature)
            function = replace(function, signature=stated)
        if self.cluster is not None:
            _check_cluster(name, self.cluster, function)
            if function.max_cluster > 1:  # or else it is one block, which needs no attribute
                function = replace(function, cluster=self.cluster)
        if self.cooperative or function.cooperative:
            function.residency()  # so that the event loop finds it measured
            function = replace(function, cooperative=True)
        return function


def _cluster_size(name: str, cluster: Any) -> Triple:
    axes = cluster if isinstance(cluster, tuple | list) else (cluster,)
    counts = [operator.index(each) for each in axes if isinstance(each, int | np.integer)]
    if not 1 <= len(counts) == len(axes) <= 3 or min(counts) < 1 or bool in map(type, axes):
        raise ArgumentError(
            f"{name}: cluster is {cluster!r}. Give the blocks on one, two or three axes, as whole "
            "numbers from 1 up."
        )
    x, y, z, *_ = *counts, 1, 1
    return x, y, z


def _check_cluster(name: str, cluster: Triple, function: Function) -> None:
    if function.cluster not in (None, cluster):
        raise ArgumentError(
            f"{name}: cluster is {cluster}, but the kernel was compiled for {function.cluster}. "
            "Leave out cluster=."
        )
    if math.prod(cluster) > function.max_cluster == 1:
        raise ArgumentError(
            f"{name}: cluster is {cluster}, but this device has no thread block clusters. "
            "They need a GPU of compute capability 9.0 or later."
        )
    if math.prod(cluster) > function.max_cluster:
        raise ArgumentError(
            f"{name}: cluster {cluster} has {math.prod(cluster)} blocks, but at most "
            f"{function.max_cluster} are allowed. Use a smaller cluster."
        )
