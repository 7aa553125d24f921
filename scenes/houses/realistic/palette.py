"""The materials of a realistic house: the user's photos, in mostly muted colours."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from PIL import Image

from scenes.files.mesh import MIRROR, REPEAT, Texture
from scenes.houses import patterns
from scenes.houses.palette import Material, Palette
from scenes.houses.patterns import choose_item, sample_colour
from scenes.houses.realistic import pictures
from scenes.houses.realistic.assets import AssetLibrary
from scenes.robot.images import decode_image, encode_jpeg

# A photo suits a use if its path has one of these words.
_KEYWORDS = {
    "floor": "floor|plank|parquet|tile|carpet|marble|concrete|terrazzo|granite|tatami|travertine",
    "wall": "wall|plaster|paint|paper|brick|concrete|siding|travertine|marble",
    "ceiling": "ceiling|plaster|plank|concrete",
    "wood": "wood|bamboo|chipboard|plastic|metal",
    "cloth": "fabric|cloth|leather|carpet|rug",
}
_ANY_PHOTO_PROBABILITY = 0.15
_POOL_SIZE = 5  # of each furniture finish, which bounds the texture memory of a house
_PICTURE_POOL_SIZE = 24


class RealisticPalette(Palette):
    def __init__(self, rng: Generator, library: AssetLibrary, plain_probability: float) -> None:
        self.library = library
        self._vividness = float(np.clip(rng.uniform(-0.1, 1.2), 0.1, 1))
        self._is_dark = rng.random() < 0.12
        super().__init__(rng)
        self._plain_probability = plain_probability
        if rng.random() < 0.35:  # paint with no texture at all
            self._paint = self._add_texture(patterns.render_flat, np.full(3, 0.95), 1.0)
        # A house repeats a few models, as real ones repeat chairs.
        self._model_indices = rng.permutation(len(library.models))[: rng.integers(10, 33)].tolist()

    def choose_model(self, role: str) -> int | None:
        """Return the index of a model with `role`, or None if this house has none."""
        indices = [i for i in self._model_indices if self.library.models[i].role == role]
        return choose_item(self._rng, indices) if indices else None

    def mute_colour(self, colour: np.ndarray) -> np.ndarray:
        """Return `colour`, or an image, with this house's saturation."""
        grey = colour.mean(-1, keepdims=True)
        return grey + (colour - grey) * self._vividness

    def _mute_material(self, material: Material) -> Material:
        return replace(material, tint=tuple(self.mute_colour(np.array(material.tint))))

    def _add_image(self, pixels: np.ndarray, tile_m: float | None, wrap: int = REPEAT) -> Material:
        self.textures.append(Texture(encode_jpeg(pixels.clip(0, 255).astype("u1")), (wrap, wrap)))
        return Material(len(self.textures) - 1, tile_m)

    def _add_texture(
        self, pattern: patterns.Pattern, colour: np.ndarray, tile_m: float | None
    ) -> Material:
        return super()._add_texture(lambda *a: self.mute_colour(pattern(*a)), colour, tile_m)

    def _make_surface(self, use: str, tile_m: float, fallback: Callable[[], Material]) -> Material:
        rng, photos = self._rng, self.library.photo_names["surfaces"]
        if not photos or rng.random() < 0.1:
            return self._mute_material(fallback())
        indices = [i for i, name in enumerate(photos) if re.search(_KEYWORDS[use], name)]
        if not indices or rng.random() < _ANY_PHOTO_PROBABILITY:
            indices = list(range(len(photos)))
        pixels = np.asarray(self.library.read_photo("surfaces", choose_item(rng, indices)), "f4")
        mean = pixels.mean((0, 1))
        pixels = mean + (pixels - mean) * rng.uniform(0.5, 1.2)
        pixels = (pixels + self.mute_colour(pixels)) / 2
        pixels *= (150 / max(mean.mean(), 20)) ** rng.uniform(0, 0.7)
        if use != "wall" and rng.random() < 0.5:
            pixels = pixels.swapaxes(0, 1)
        edge_step = (
            np.abs(pixels[0] - pixels[-1]).mean() + np.abs(pixels[:, 0] - pixels[:, -1]).mean()
        )
        is_tileable = edge_step < 4 * np.abs(np.diff(pixels, axis=0)).mean()
        tile_m *= float(np.exp(rng.normal(0, 0.35)))
        return self._add_image(pixels, tile_m, REPEAT if is_tileable else MIRROR)

    def _make_plain(self) -> Material:
        rng = self._rng
        if rng.random() < (0.8 if self._is_dark else 0.2):
            return self.make_paint(self.mute_colour(sample_colour(rng, (0, 0.7), (0.15, 0.85))))
        return self.make_paint(sample_colour(rng, (0, 0.14), (0.8, 1), (0.05, 0.18)))

    def make_wall(self) -> Material:
        if self._rng.random() < self._plain_probability:
            return self._make_plain()
        if self._rng.random() < 0.15:  # a mural, a tapestry or ornate panelling
            picture = np.asarray(self._sample_picture())
            return self._add_image(picture, self._rng.uniform(0.5, 3), MIRROR)
        return self._make_surface("wall", 1.6, super().make_wall)

    def make_floor(self) -> Material:
        if self._rng.random() < 0.1:
            return self._make_plain()
        return self._make_surface("floor", 1.7, super().make_floor)

    def make_ceiling(self) -> Material:
        if self._rng.random() < 0.8:
            return self._make_plain()
        return self._make_surface("ceiling", 2.0, super().make_ceiling)

    def make_paint(self, colour: np.ndarray | None = None) -> Material:
        return super().make_paint(
            self.mute_colour(sample_colour(self._rng)) if colour is None else colour
        )

    def make_wood(self) -> Material:
        def make_material() -> Material:
            if self._rng.random() < 0.35:
                return self.make_paint(np.full(3, choose_item(self._rng, [0.1, 0.3, 0.9, 1.0])))
            return self._make_surface("wood", 0.9, lambda: Palette.make_wood(self))

        return self._sample_pool("wood", make_material, _POOL_SIZE)

    def make_cloth(self) -> Material:
        def make_material() -> Material:
            return self._make_surface("cloth", 0.7, lambda: Palette.make_cloth(self))

        if self._rng.random() < 0.35:
            return self._mute_material(super().make_cloth())
        return self._sample_pool("cloth", make_material, _POOL_SIZE)

    def make_rug(self) -> Material:
        if self._rng.random() < 0.3:  # a symmetric ornament
            picture = np.asarray(self._sample_picture())
            return self._add_image(picture, self._rng.uniform(0.2, 0.9), MIRROR)
        return self._make_surface("cloth", 1.2, super().make_rug)

    def make_front(self, case: Material) -> Material:
        return case if self._rng.random() < 0.3 else super().make_front(self._to_paint(case))

    def _to_paint(self, material: Material) -> Material:
        """Return paint in the mean colour of `material`."""
        pixels = decode_image(self.textures[material.texture_id].data, 1)
        return self.make_paint(pixels.mean((0, 1)) / 255 * material.tint)

    def make_books(self, case: Material) -> Material:
        def make_material() -> Material:
            if self._rng.random() < 0.4:
                return Palette.make_books(self, self._to_paint(case))
            pixels = pictures.render_shelves(
                self._rng, self._sample_picture, self._to_paint(case).tint
            )
            return self._add_image(pixels, None)

        return self._sample_pool("books", make_material, _POOL_SIZE)

    def make_artwork(self) -> Material:
        def make_material() -> Material:
            pixels = pictures.render_framed_picture(self._rng, self._sample_picture)
            return self._add_image(pixels, None)

        return self._sample_pool("artwork", make_material, _PICTURE_POOL_SIZE)

    def make_window(self) -> Material:
        def make_material() -> Material:
            pixels = pictures.render_window(self._rng, self._sample_picture)
            return replace(self._add_image(pixels, None), is_emissive=True)

        return self._sample_pool("window", make_material, 2)

    def _sample_picture(self) -> Image.Image:
        """Return a random crop of a painting, or an abstract picture, at SIZE_PX."""
        rng, count = self._rng, len(self.library.photo_names["paintings"])
        if not count or rng.random() < 0.25:
            pattern = choose_item(rng, [patterns.render_artwork, patterns.render_marble])
            pixels = self.mute_colour(pattern(rng, sample_colour(rng)))
            return Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8))
        painting = self.library.read_photo("paintings", int(rng.integers(count)))
        return pictures.augment_painting(rng, painting)
