"""Floor plans: rectangular rooms, and the openings that connect them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator


@dataclass(frozen=True)
class Proportions:
    min_size_m: tuple[float, float] = (8.5, 7)  # the whole house
    max_size_m: tuple[float, float] = (16, 13)
    room_m2: tuple[float, float] = (18, 42)  # a larger room is split
    min_room_width_m: float = 2.5
    hallway_m: tuple[float, float] = (1.4, 2.1)
    door_m: tuple[float, float] = (0.9, 1.3)
    jamb_m: float = 0.25  # the minimum wall length beside an opening
    min_room_count: int = 3


@dataclass(frozen=True)
class Opening:
    axis: int  # the plan axis that crosses it: 0 is x, 1 is z
    position_m: float
    span_m: tuple[float, float]  # along the other axis
    height_m: float


@dataclass
class Room:
    low: np.ndarray  # (x, z), to the middle of the walls
    high: np.ndarray
    openings: list[Opening] = field(default_factory=list)

    @property
    def size_m(self) -> np.ndarray:
        return self.high - self.low


def plan_rooms(rng: Generator, ceiling_m: float, sizes: Proportions) -> list[Room]:
    while True:
        house = Room(np.zeros(2), rng.uniform(sizes.min_size_m, sizes.max_size_m))
        max_m2 = rng.uniform(*sizes.room_m2)
        rooms = _split_room(rng, sizes, house, max_m2, hallway=rng.random() < 0.5)
        if len(rooms) > 4 and rng.random() < 0.4:
            rooms.pop(0)  # a corner room, which leaves an L-shaped plan
        if len(rooms) >= sizes.min_room_count and _connect_rooms(rng, sizes, rooms, ceiling_m):
            return rooms


def _split_room(
    rng: Generator, sizes: Proportions, room: Room, max_m2: float, hallway: bool = False
) -> list[Room]:
    axis = int(np.argmax(room.size_m * rng.uniform(0.8, 1.2, 2)))
    gap_m = rng.uniform(*sizes.hallway_m) if hallway else 0.0
    slack_m = room.size_m[axis] - 2 * sizes.min_room_width_m - gap_m
    if slack_m < 0 or room.size_m.prod() < max_m2 * rng.uniform(0.7, 1.4):
        return [room]
    split_m = room.low[axis] + sizes.min_room_width_m + slack_m * rng.beta(2, 2)

    def slice_room(start_m: float, end_m: float) -> Room:
        low, high = room.low.copy(), room.high.copy()
        low[axis], high[axis] = start_m, end_m
        return Room(low, high)

    return [
        *_split_room(rng, sizes, slice_room(room.low[axis], split_m), max_m2),
        *([slice_room(split_m, split_m + gap_m)] if hallway else []),
        *_split_room(rng, sizes, slice_room(split_m + gap_m, room.high[axis]), max_m2),
    ]


def _connect_rooms(rng: Generator, sizes: Proportions, rooms: list[Room], ceiling_m: float) -> bool:
    """Open a random spanning tree of the shared walls, plus loops. Return whether it spans."""
    shared_walls = []
    for i, first in enumerate(rooms):
        for j, second in enumerate(rooms):
            for axis in range(2):
                start_m = max(first.low[1 - axis], second.low[1 - axis]) + sizes.jamb_m
                end_m = min(first.high[1 - axis], second.high[1 - axis]) - sizes.jamb_m
                if first.high[axis] == second.low[axis] and end_m - start_m >= sizes.door_m[0]:
                    shared_walls.append((i, j, axis, start_m, end_m))
    components, wide_probability = np.arange(len(rooms)), rng.uniform(0.1, 0.6)
    for index in rng.permutation(len(shared_walls)):
        i, j, axis, start_m, end_m = shared_walls[index]
        if components[i] == components[j] and rng.random() > 0.3:
            continue
        components[components == components[j]] = components[i]
        wide = rng.random() < wide_probability
        width_m = min(rng.uniform(*((1.4, 3.2) if wide else sizes.door_m)), end_m - start_m)
        start_m += rng.random() * (end_m - start_m - width_m)
        height_m = rng.uniform(2.0, ceiling_m - 0.05) if wide else 2.05
        opening = Opening(axis, rooms[i].high[axis], (start_m, start_m + width_m), height_m)
        rooms[i].openings.append(opening)
        rooms[j].openings.append(opening)
    return len(set(components)) == 1
