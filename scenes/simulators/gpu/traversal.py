"""Find the nearest front face along a camera ray, in the hierarchy that bvh.py builds."""

import warp as wp

from scenes.simulators.gpu.bvh import LEAF_COUNT_BITS, MAX_DEPTH
from scenes.simulators.gpu.memory_access import (
    get_xyz,
    load_int,
    load_vec2i,
    load_vec4,
    offset_address,
)
from scenes.simulators.projection import NEAR_M

_NODE_BYTES, _TRIANGLE_BYTES = 64, 48
_FAR_M, _MISS = 1e20, 1e30
# Of faces whose depths differ by less than this fraction, the file's first one is visible. Rounding
# error would otherwise decide each pixel where coplanar faces overlap.
_TIE_TOLERANCE = 1e-5
_END = -(2**31) + 8  # a reference that no leaf has


@wp.struct
class Ray:
    """A camera ray. The three axes map an offset from `origin` to a space where the ray is +z."""

    origin: wp.vec3
    x_axis: wp.vec3
    y_axis: wp.vec3
    z_axis: wp.vec3  # the optical axis, so that z is depth


@wp.func
def project_vertex(ray: Ray, triangles: wp.uint64, triangle: int, corner: int) -> wp.vec3:
    vertex = load_vec4(offset_address(triangles, triangle, _TRIANGLE_BYTES), corner)
    offset = get_xyz(vertex) - ray.origin
    return wp.vec3(
        wp.dot(offset, ray.x_axis), wp.dot(offset, ray.y_axis), wp.dot(offset, ray.z_axis)
    )


@wp.func
def _get_rank(triangles: wp.uint64, triangle: int) -> int:
    """Return the index of `triangle` in the scene file."""
    return load_int(offset_address(triangles, triangle, _TRIANGLE_BYTES), 3)


@wp.func
def _is_inside_edge(a: wp.vec3, b: wp.vec3) -> bool:
    # A comparison, unlike a difference, is never fused with a product. Both triangles that share
    # an edge therefore round identically, and no ray passes between them.
    return a[0] * b[1] >= a[1] * b[0]


@wp.func
def _intersect_triangle(ray: Ray, triangles: wp.uint64, triangle: int) -> float:
    """Return the depth at which `ray` hits the front of `triangle`, or _MISS."""
    a = project_vertex(ray, triangles, triangle, 0)
    b = project_vertex(ray, triangles, triangle, 1)
    c = project_vertex(ray, triangles, triangle, 2)
    depth_m = _MISS
    if _is_inside_edge(a, b) and _is_inside_edge(b, c) and _is_inside_edge(c, a):
        ab, ac = b - a, c - a
        normal = wp.cross(ab, ac)
        if normal[2] > 0.0:
            # Clamped, because the plane of a degenerate triangle is only rounding error.
            nearest, farthest = wp.min(wp.min(a[2], b[2]), c[2]), wp.max(wp.max(a[2], b[2]), c[2])
            depth_m = wp.clamp(wp.dot(normal, a) / normal[2], nearest, farthest)
    return depth_m


@wp.func
def _intersect_box(
    centre: wp.vec3, half_extent: wp.vec3, scale: wp.vec3, offset: wp.vec3, limit_m: float
) -> float:
    """Return the depth at which a ray enters a box before `limit_m`, or _MISS."""
    # A centre and a half extent turn six min/max into multiply-adds, which issue at twice the rate.
    middle = wp.cw_mul(centre, scale) + offset
    radius = wp.cw_mul(half_extent, wp.abs(scale))
    low, high = middle - radius, middle + radius
    entry_m = wp.max(wp.max(low[0], low[1]), wp.max(low[2], NEAR_M))
    exit_m = wp.min(wp.min(high[0], high[1]), wp.min(high[2], limit_m))
    return wp.where(entry_m <= exit_m, entry_m, _MISS)


@wp.func
def _invert_component(value: float) -> float:
    return 1.0 / wp.where(wp.abs(value) > 1e-9, value, 1e-9)


@wp.func
def cast_ray(
    ray: Ray, direction: wp.vec3, nodes: wp.uint64, triangles: wp.uint64
) -> tuple[int, float]:
    """Return the nearest triangle, or -1, and its depth. `direction` advances one unit of depth."""
    scale = wp.vec3(
        _invert_component(direction[0]),
        _invert_component(direction[1]),
        _invert_component(direction[2]),
    )
    offset = -wp.cw_mul(ray.origin, scale)
    # Each entry is a deferred reference, and the bits of the depth at which the ray enters its box.
    # Indexing `storage` itself would reload its shape and strides from memory at each access.
    storage = wp.empty(shape=MAX_DEPTH, dtype=wp.vec2i)
    stack = wp.array(ptr=storage.ptr, shape=(MAX_DEPTH,), dtype=wp.vec2i)
    stack[0] = wp.vec2i(_END, 0)
    top, reference, hit, limit_m = wp.uint32(0), wp.int32(0), wp.int32(-1), wp.float32(_FAR_M)
    while reference != _END:
        if reference >= 0:
            node = offset_address(nodes, reference, _NODE_BYTES)
            p, q, r = load_vec4(node, 0), load_vec4(node, 1), load_vec4(node, 2)
            children = load_vec2i(node, 6)
            left = _intersect_box(get_xyz(p), wp.vec3(p[3], q[0], q[1]), scale, offset, limit_m)
            right = _intersect_box(
                wp.vec3(q[2], q[3], r[0]), wp.vec3(r[1], r[2], r[3]), scale, offset, limit_m
            )
            if wp.min(left, right) < _MISS:
                reference = wp.where(left <= right, children[0], children[1])
                if wp.max(left, right) < _MISS:
                    deferred = wp.where(left <= right, children[1], children[0])
                    top += wp.uint32(1)
                    stack[top] = wp.vec2i(deferred, wp.cast(wp.max(left, right), wp.int32))
                continue
        else:
            start = ~reference >> LEAF_COUNT_BITS
            for triangle in range(start, start + (~reference & ((1 << LEAF_COUNT_BITS) - 1))):
                depth_m = _intersect_triangle(ray, triangles, triangle)
                if depth_m >= NEAR_M and depth_m < limit_m:
                    is_tied = depth_m > limit_m * (1.0 - 2.0 * _TIE_TOLERANCE)
                    if not is_tied or _get_rank(triangles, triangle) < _get_rank(triangles, hit):
                        hit, limit_m = triangle, depth_m * (1.0 + _TIE_TOLERANCE)
        while wp.cast(stack[top][1], wp.float32) > limit_m:
            top -= wp.uint32(1)
        reference = stack[top][0]
        top -= wp.uint32(1)
    return hit, limit_m / (1.0 + _TIE_TOLERANCE)
