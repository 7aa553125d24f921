"""The ray caster's main kernel: one thread per pixel, for any number of cameras and scenes."""

import warp as wp

from scenes.simulators.gpu.layout import Camera, get_camera_axes
from scenes.simulators.gpu.line_kernel import blend_line
from scenes.simulators.gpu.memory_access import get_xyz, load_int, load_vec4, offset_address
from scenes.simulators.gpu.texture_filtering import sample_texture
from scenes.simulators.gpu.traversal import Ray, cast_ray, project_vertex
from scenes.simulators.projection import SNAP_PX

wp.set_module_options({"enable_backward": False, "fast_math": True, "default_grid_stride": False})

# A block of threads renders one tile. Each 32 of them, which run in lockstep, take 8 x 4 pixels,
# so that their rays visit nearly the same nodes.
TILE_WIDTH_PX, TILE_HEIGHT_PX = 16, 8
BLOCK_SIZE = TILE_WIDTH_PX * TILE_HEIGHT_PX
# Blocks per multiprocessor, which allows 64 registers a thread. With 56 the compiler spills,
# and with 48 it also loads each node in two rounds.
_MIN_BLOCK_COUNT = 8
_ATTRIBUTE_BYTES = 64


@wp.func
def _locate_pixel(thread: int, size_px: int) -> tuple[int, int, int]:
    """Return the camera index, row and column of `thread`."""
    tile, lane = wp.uint32(thread) // wp.uint32(BLOCK_SIZE), thread & (BLOCK_SIZE - 1)
    column_count = wp.uint32(size_px + TILE_WIDTH_PX - 1) // wp.uint32(TILE_WIDTH_PX)
    row_count = wp.uint32(size_px + TILE_HEIGHT_PX - 1) // wp.uint32(TILE_HEIGHT_PX)
    row = tile // column_count
    x = int(tile % column_count) * TILE_WIDTH_PX + (lane >> 6) * 8 + (lane & 7)
    y = int(row % row_count) * TILE_HEIGHT_PX + (lane >> 3 & 7)
    return int(row // row_count), y, x


@wp.func
def _shade_triangle(
    ray: Ray, cameras: wp.array[Camera], view: int, triangle: int, pixel_step: wp.vec2
) -> tuple[wp.vec3, float]:
    """Return the colour, from 0 to 255, and the depth where `ray` meets `triangle`'s plane."""
    scene = cameras[view].scene
    a = project_vertex(ray, scene.triangles, triangle, 0)
    ab = project_vertex(ray, scene.triangles, triangle, 1) - a
    ac = project_vertex(ray, scene.triangles, triangle, 2) - a
    # For a ray along (x, y, 1), the barycentric weights of b and c are these planes over `normal`.
    normal, b_plane, c_plane = wp.cross(ab, ac), wp.cross(ac, a), wp.cross(a, ab)
    scale = 1.0 / normal[2]
    b_weight, c_weight = b_plane[2] * scale, c_plane[2] * scale
    record = offset_address(scene.attributes, triangle, _ATTRIBUTE_BYTES)
    p, q, r = load_vec4(record, 0), load_vec4(record, 1), load_vec4(record, 2)
    vs = load_vec4(record, 3)
    value = p + (q - p) * b_weight + (r - p) * c_weight
    colour, texture = wp.vec3(255.0), load_int(record, 15)
    if texture > 0:  # texture 0 is white
        b_gradient, c_gradient = b_plane - normal * b_weight, c_plane - normal * c_weight
        uv_b, uv_c = wp.vec2(q[3] - p[3], vs[1] - vs[0]), wp.vec2(r[3] - p[3], vs[2] - vs[0])
        colour = sample_texture(
            scene,
            texture,
            wp.vec2(value[3], vs[0] + uv_b[1] * b_weight + uv_c[1] * c_weight),
            (uv_b * b_gradient[0] + uv_c * c_gradient[0]) * (scale * pixel_step[0]),
            (uv_b * b_gradient[1] + uv_c * c_gradient[1]) * (scale * pixel_step[1]),
        )
    return wp.cw_mul(colour, get_xyz(value)), a[2] + ab[2] * b_weight + ac[2] * c_weight


@wp.kernel(launch_bounds=(BLOCK_SIZE, _MIN_BLOCK_COUNT))
def render_pixels(
    cameras: wp.array[Camera],
    pixel_step: wp.vec2,
    line_fragments: wp.array3d[wp.int64],
    views: wp.array4d[wp.uint8],
    depths: wp.array3d[wp.float32],
) -> None:
    """Fill `views`, and `depths` unless it is empty. `pixel_step` is a pixel's size at depth 1."""
    size_px = views.shape[1]
    view, y, x = _locate_pixel(wp.tid(), size_px)
    if wp.max(x, y) >= size_px:
        return
    camera, centre_px = cameras[view], 0.5 * float(size_px - 1)
    right, up, forward = get_camera_axes(camera.rotation)
    # The ray is offset by SNAP_PX to find the triangle, which gives OpenGL's rule for an edge.
    x_slope = (float(x) - centre_px + SNAP_PX) * pixel_step[0]
    y_slope = (centre_px - float(y)) * pixel_step[1]
    ray = Ray()
    ray.origin = camera.position
    ray.x_axis = right - forward * x_slope
    ray.y_axis = up - forward * y_slope
    ray.z_axis = forward
    direction = forward + right * x_slope + up * y_slope
    triangle, depth_m = cast_ray(ray, direction, camera.scene.nodes, camera.scene.triangles)
    colour, centre_depth_m = wp.vec3(), 0.0
    if triangle >= 0:
        ray.x_axis = ray.x_axis + forward * (SNAP_PX * pixel_step[0])
        colour, centre_depth_m = _shade_triangle(ray, cameras, view, triangle, pixel_step)
    else:
        depth_m = 0.0
    if line_fragments.shape[0] > 0:
        fragment = line_fragments[view, y, x]
        if fragment != wp.int64(0):  # compared at the pixel's centre, where the line was sampled
            colour, depth_m = blend_line(fragment, colour, centre_depth_m)
    for channel in range(3):
        views[view, y, x, channel] = wp.uint8(int(wp.clamp(colour[channel], 0.0, 255.0) + 0.5))
    if depths.shape[0] > 0:
        depths[view, y, x] = depth_m
