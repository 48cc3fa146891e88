"""A game as a user would write it: walk through a row of rooms, of which the player sees only the present one."""

import random

from PIL import Image, ImageDraw

MOVES = ("up", "right", "down", "left")
_SIDE, _WALL, _DOOR = 56, 12, 26
_FLOORS = ("white", "ivory", "lavender", "mistyrose", "lightcyan", "gainsboro")


class Rooms:
    """Each room has a green door in one wall. A move through it pays, and any other reply ends the game."""

    def __init__(self, rooms: int = 3, dark: bool = False) -> None:
        """With `dark`, the rooms after the first are black, which shows how much a player needs their images."""
        self._rooms, self._dark = rooms, dark

    def reset(self, seed: int) -> Image.Image:
        self._chance, self._passed = random.Random(seed), 0
        return self._next_room()

    def step(self, action: str) -> tuple[Image.Image | None, float, bool, dict[str, int]]:
        through = action.strip() == self.door
        self._passed += through
        escaped = self._passed == self._rooms
        done, info = escaped or not through, {"correct": escaped, "rooms": self._passed}
        return None if done else self._next_room(), through / self._rooms, done, info

    def _next_room(self) -> Image.Image:
        self.door = self._chance.choice(MOVES)
        if self._dark and self._passed:
            return Image.new("RGB", (_SIDE, _SIDE))
        image = Image.new("RGB", (_SIDE, _SIDE), self._chance.choice(_FLOORS))
        pen, left = ImageDraw.Draw(image), self._chance.randint(_WALL, _SIDE - _WALL - _DOOR)
        pen.rectangle((0, 0, _SIDE - 1, _SIDE - 1), outline="dimgray", width=_WALL)
        pen.rectangle((left, 0, left + _DOOR - 1, _WALL - 1), fill="lime")
        x, y = (self._chance.randint(16, 32) for _ in range(2))
        pen.ellipse((x, y, x + 8, y + 8), fill="red")
        return image.rotate(-90 * MOVES.index(self.door))
