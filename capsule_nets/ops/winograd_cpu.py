"""The Numba kernel of :mod:`capsule_nets.ops.winograd`.

A column is one tile through all slices. A group of columns is transformed into 36 matrices, with a row for each
slice and a zero row between columns. A row and the next two lie side by side in memory, so one product for each
matrix also convolves across the slices. A group stays in cache from its first transform to its last.
"""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from capsule_nets.ops.routing.cpu import flat, helper, parallel_workers
from capsule_nets.ops.routing.lanes import FUSE, address, shuffle
from capsule_nets.ops.winograd import CHANNEL_STEP, INPUT_TRANSFORM, OUTPUT_TRANSFORM, SPAN, TILE

VECTOR, INDEX = ir.VectorType(ir.FloatType(), CHANNEL_STEP), ir.IntType(64)
ACCUMULATORS = 12  # Of AVX2's 16 registers.
GROUP_ROWS = 48
Job = namedtuple("Job", "columns slices height width taps inputs outputs group panel input_plane output_plane")


def combined(builder: Any, weights: Sequence[float], values: Sequence[Any]) -> Any:
    """Emit a weighted sum. A weight of 1 comes first, so that each other term is one instruction."""
    terms = sorted(((weight, value) for weight, value in zip(weights, values) if weight), key=lambda term: term[0] != 1)
    total, *others = (builder.fmul(VECTOR(float(weight)), value, flags=FUSE) for weight, value in terms)
    for term in others:
        total = builder.fadd(total, term, flags=FUSE)
    return total


def tile_transform(matrix: np.ndarray, *, writes_voxels: bool = False) -> Any:
    """Make a function that applies ``matrix`` along both axes of a tile, for one vector of channels.

    It takes ``(voxels, start, places, matrices, start, plane)``. A negative place lies outside the grid.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def at(array: int, index: Any, kind: Any = VECTOR) -> Any:
            return address(context, builder, signature.args[array], args[array], index, kind)

        def voxel(k: int) -> Any:
            place = builder.load(at(2, INDEX(k), INDEX))
            return builder.select(
                builder.icmp_signed("<", place, INDEX(0)), outside, at(0, builder.add(args[1], place))
            )

        def entry(k: int) -> Any:
            return at(3, builder.add(args[4], builder.mul(args[5], INDEX(k))))

        outside = cgutils.alloca_once_value(builder, VECTOR(0.0))
        (source, target), (after, before) = (entry, voxel) if writes_voxels else (voxel, entry), matrix.shape
        lines = ([builder.load(source(y * before + x), align=4) for x in range(before)] for y in range(before))
        halfway = [[combined(builder, weights, line) for weights in matrix] for line in lines]
        for x, line in enumerate(zip(*halfway)):
            for y, weights in enumerate(matrix):
                builder.store(combined(builder, weights, line), target(y * after + x), align=4)

    return intrinsic(
        lambda _, voxels, a, places, matrices, b, c: (
            types.void(voxels, types.intp, places, matrices, types.intp, types.intp),
            emit,
        )
    )


def block_product(vectors: int, *, adds: bool) -> Any:
    """Make a function that keeps one block of a matrix product in registers, ``vectors`` wide.

    It takes the three matrices, and ``(start, row step, column step)`` of the left one, ``(start, row step)`` of the
    right one and of the result, and the length of the sums.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left, left_row, left_column, right, right_row, out, out_row, length = cgutils.unpack_tuple(builder, args[3])

        def at(array: int, start: Any, count: Any, step: Any, kind: Any, vector: int = 0) -> Any:
            index = builder.add(builder.add(start, builder.mul(count, step)), INDEX(vector * CHANNEL_STEP))
            return address(context, builder, signature.args[array], args[array], index, kind)

        rows = range(ACCUMULATORS // vectors)
        results = {(i, j): at(2, out, INDEX(i), out_row, VECTOR, j) for i in rows for j in range(vectors)}
        sums = {
            key: cgutils.alloca_once_value(builder, builder.load(result, align=4) if adds else VECTOR(0.0))
            for key, result in results.items()
        }
        with cgutils.for_range(builder, length) as loop:
            line = [builder.load(at(1, right, loop.index, right_row, VECTOR, j), align=4) for j in range(vectors)]
            first = builder.add(left, builder.mul(loop.index, left_column))
            for i in rows:
                one = builder.load(at(0, first, INDEX(i), left_row, ir.VectorType(ir.FloatType(), 1)), align=4)
                factor = shuffle(builder, one, one, [0] * CHANNEL_STEP)
                for j, vector in enumerate(line):
                    term = builder.fmul(factor, vector, flags=FUSE)
                    builder.store(builder.fadd(builder.load(sums[i, j]), term, flags=FUSE), sums[i, j])
        for key, result in results.items():
            builder.store(builder.load(sums[key]), result, align=4)

    return intrinsic(lambda _, a, b, c, sizes: (types.void(a, b, c, types.UniTuple(types.intp, 8)), emit))


read_inputs, read_gradients = tile_transform(INPUT_TRANSFORM), tile_transform(OUTPUT_TRANSFORM.T)
write_outputs = tile_transform(OUTPUT_TRANSFORM, writes_voxels=True)
narrow_product, wide_product = block_product(1, adds=False), block_product(2, adds=False)
add_wide_product = block_product(2, adds=True)


@helper
def place_tile(places: Any, job: Job, column: int, channels: int, margin: int) -> int:
    """Fill in where a tile's voxels lie in a slice, and return where the column's first slice starts."""
    across, down, side = -(-job.width // TILE), -(-job.height // TILE), TILE + 2 * margin
    item, tile = divmod(column, across * down)
    top, left = tile // across * TILE - margin, tile % across * TILE - margin
    for y in range(top, top + side):
        for x in range(left, left + side):
            is_inside = 0 <= y < job.height and 0 <= x < job.width
            places[(y - top) * side + x - left] = (y * job.width + x) * channels if is_inside else -1
    return item * job.slices * job.height * job.width * channels


@njit(cache=True, nogil=True, error_model="numpy")
def work(first: int, end: int, job: Job, features: Any, kernel: Any, outputs: Any, sums: Any, memory: Any) -> None:
    """Convolve a range of columns into ``outputs``. Given room in ``sums``, read the output's gradient from
    ``outputs`` instead, and add to the transformed kernel's gradient."""
    inputs, products, places = memory, memory[SPAN**2 * job.input_plane :], np.empty(SPAN**2, np.int64)
    period, area, taps = job.slices + job.taps // 2, job.height * job.width, job.taps * job.inputs
    for start in range(first, end, job.group):
        count = min(job.group, end - start)
        for column in range(count):
            item = place_tile(places, job, start + column, job.inputs, 1)
            for z in range(job.slices):
                voxel, row = item + z * area * job.inputs, (column * period + z + job.taps // 2) * job.inputs
                for c in range(0, job.inputs, CHANNEL_STEP):
                    read_inputs(features, voxel + c, places, inputs, row + c, job.input_plane)
        rows = count * period - job.taps // 2
        for p in range(0 if len(sums) else SPAN**2):
            for n in range(0, job.outputs, job.panel):
                for m in range(0, rows, ACCUMULATORS * CHANNEL_STEP // job.panel):
                    left, right = p * job.input_plane + m * job.inputs, (p * job.outputs + n) * taps
                    out = p * job.output_plane + m * job.outputs + n
                    sizes = left, job.inputs, 1, right, job.panel, out, job.outputs, taps
                    if job.panel == CHANNEL_STEP:
                        narrow_product(inputs, kernel, products, sizes)
                    else:
                        wide_product(inputs, kernel, products, sizes)
        for column in range(count):
            item = place_tile(places, job, start + column, job.outputs, 0)
            for z in range(job.slices):
                voxel, row = item + z * area * job.outputs, (column * period + z) * job.outputs
                for c in range(0, job.outputs, CHANNEL_STEP):
                    if len(sums):
                        read_gradients(outputs, voxel + c, places, products, row + c, job.output_plane)
                    else:
                        write_outputs(outputs, voxel + c, places, products, row + c, job.output_plane)
        for p in range(SPAN**2 if len(sums) else 0):
            for m in range(0, taps, ACCUMULATORS // 2):
                for n in range(0, job.outputs, job.panel):
                    left, right = p * job.input_plane + m, p * job.output_plane + n
                    out = p * (len(sums) // SPAN**2) + m * job.outputs + n
                    sizes = left, 1, job.inputs, right, job.outputs, out, job.outputs, rows
                    add_wide_product(inputs, products, sums, sizes)


@njit(cache=True, nogil=True, parallel=True)
def work_in_parallel(n: Any, features: Any, kernel: Any, outputs: Any, sums: Any, memory: Any) -> None:
    for worker in prange(len(memory)):
        job = Job(n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], n[10])
        first, end = np.intp(worker) * job.columns // len(memory), np.intp(worker + 1) * job.columns // len(memory)
        work(first, end, job, features, kernel, outputs, sums[worker], memory[worker])


def panel_width(outputs: int) -> int:
    return CHANNEL_STEP if outputs % (2 * CHANNEL_STEP) else 2 * CHANNEL_STEP


def launch(features: Tensor, kernel: Tensor, outputs: Tensor, taps: int) -> Tensor:
    """With an empty ``kernel``, return its gradient ``[36, taps × inputs, outputs]``."""
    (batch, slices, height, width, inputs), channels = features.shape, outputs.shape[-1]
    columns, period = batch * -(-height // TILE) * -(-width // TILE), slices + taps // 2
    group = max(GROUP_ROWS // period, 1)
    # Spare rows take what whole blocks overshoot. An odd number of cache lines keeps the 36 planes in different sets.
    planes = ((-(-(group * period + ACCUMULATORS + 2) * each // 16) | 1) * 16 for each in (inputs, channels))
    job = Job(columns, slices, height, width, taps, inputs, channels, group, panel_width(channels), *planes)
    with parallel_workers(columns) as workers:
        memory = features.new_zeros(workers, SPAN**2 * (job.input_plane + job.output_plane)).numpy()
        sums = features.new_zeros(
            workers, SPAN**2, 0 if kernel.numel() else taps * inputs + ACCUMULATORS // 2, channels
        )
        arrays = flat(features), flat(kernel), flat(outputs)
        if workers == 1:
            work(0, columns, job, *arrays, flat(sums), memory[0])
        else:
            work_in_parallel(np.array(job), *arrays, sums.flatten(1).numpy(), memory)
    return (sums[0] if workers == 1 else sums.sum(0))[:, : taps * inputs]
