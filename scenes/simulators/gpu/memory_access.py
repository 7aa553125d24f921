"""Loads by device address, so that one launch can read scenes that are separate allocations.

On CUDA, each is one aligned load instruction through the read-only cache.
"""

import warp as wp

_LOAD_SNIPPET = """
#if defined(__CUDA_ARCH__)
    const {cuda_type} value = __ldg(reinterpret_cast<const {cuda_type}*>(address) + index);
    return {warp_type}({components});
#else
    return reinterpret_cast<const {warp_type}*>(address)[index];
#endif
"""


def _format_load(cuda_type: str, warp_type: str, components: str) -> str:
    return _LOAD_SNIPPET.format(cuda_type=cuda_type, warp_type=warp_type, components=components)


@wp.func_native(_format_load("float4", "wp::vec4", "value.x, value.y, value.z, value.w"))
def load_vec4(address: wp.uint64, index: int) -> wp.vec4: ...


@wp.func_native(_format_load("int4", "wp::vec4i", "value.x, value.y, value.z, value.w"))
def load_vec4i(address: wp.uint64, index: int) -> wp.vec4i: ...


@wp.func_native(_format_load("int2", "wp::vec2i", "value.x, value.y"))
def load_vec2i(address: wp.uint64, index: int) -> wp.vec2i: ...


@wp.func_native(_format_load("int", "wp::int32", "value"))
def load_int(address: wp.uint64, index: int) -> wp.int32: ...


@wp.func
def offset_address(address: wp.uint64, index: int, item_bytes: int) -> wp.uint64:
    """Return the address of item `index`. Loads at constant offsets from it need no arithmetic."""
    return address + wp.uint64(wp.uint32(index)) * wp.uint64(item_bytes)


@wp.func
def get_xyz(vector: wp.vec4) -> wp.vec3:
    return wp.vec3(vector[0], vector[1], vector[2])
