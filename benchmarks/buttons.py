"""Drawn buttons with and without faults, for a screenshot whose pictures are free to publish."""

import math
import random

from PIL import Image, ImageDraw, ImageFilter

GRADES = ["good", "chipped", "cracked", "stained", "blocked hole"]
SIDE = 672
COLOURS = [(214, 84, 72), (62, 132, 196), (232, 182, 68), (84, 160, 124), (226, 214, 196)]


def buttons(per_kind, *, seed, kinds):
    """A kind is one of the grades, or "nut", which is no button."""
    draw = random.Random(seed)
    return [(picture(kind, draw), kind) for kind in kinds for _ in range(per_kind)]


def picture(kind, draw):
    grey = draw.randint(38, 62)
    belt, colour = (grey, grey + 4, grey + 12), draw.choice(COLOURS)
    x, y, radius = draw.randint(310, 362), draw.randint(300, 352), draw.randint(220, 265)
    turn = draw.uniform(0, math.tau)

    def at(angle, reach):
        return x + reach * radius * math.cos(angle), y + reach * radius * math.sin(angle)

    def shade(factor):
        return tuple(min(round(factor * value), 255) for value in colour)

    image = Image.new("RGB", (SIDE, SIDE), belt)
    ImageDraw.Draw(image).circle((x + 10, y + 18), radius, fill=(16, 18, 22))
    image = image.filter(ImageFilter.GaussianBlur(14))
    pen = ImageDraw.Draw(image)
    if kind == "nut":
        pen.regular_polygon((x, y, radius), 6, math.degrees(turn), fill=(176, 182, 190))
        pen.circle((x, y), 0.5 * radius, fill=belt, outline=(118, 124, 134), width=22)
        return image.reduce(3)

    pen.circle((x, y), radius, fill=colour, outline=shade(0.8), width=8)
    pen.circle((x, y), 0.78 * radius, fill=shade(0.92), outline=shade(1.12), width=9)
    for hole in range(4):
        fill = shade(0.88) if kind == "blocked hole" and not hole else belt
        pen.circle(at(turn + hole * math.tau / 4, 0.3), 0.1 * radius, fill, shade(0.75), 4)
    if kind == "chipped":
        corners = ((-0.3, 1.03), (-0.1, 0.8), (0.12, draw.uniform(0.7, 0.9)), (0.3, 1.03), (0, 1.1))
        pen.polygon([at(turn + angle, reach) for angle, reach in corners], fill=belt)
    elif kind == "cracked":
        path = [at(draw.gauss(turn, 0.07), step / 10) for step in range(3, draw.randint(8, 11))]
        pen.line(path, shade(0.35), width=draw.randint(4, 8))
    elif kind == "stained":
        for _ in range(draw.randint(2, 7)):
            spot = at(draw.gauss(turn, 0.25), draw.uniform(0.5, 0.85))
            pen.circle(spot, draw.randint(6, 22), fill=shade(0.6))
    return image.reduce(3)
